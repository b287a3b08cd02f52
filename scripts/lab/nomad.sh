# shellcheck shell=bash
# Inside `isolate`: shared by the scripts that talk to the lab's Nomad.
# shellcheck source=scripts/lab/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

shipped=$root/deploy/nomad
# The caller's settings must not lead to another Nomad or Docker.
unset "${!NOMAD_@}" "${!DOCKER_@}"
export NOMAD_ADDR=http://127.0.0.1:4646 NOMAD_TOKEN=${LAB_NOMAD_TOKEN:-} NOMAD_CLI_SHOW_HINTS=false

api() { curl -fsS --noproxy '*' --header "X-Nomad-Token: $NOMAD_TOKEN" "$NOMAD_ADDR/v1/$1"; }
holds() { api "$1" | jq --exit-status "$2"; }
allocation_of() { api "job/$1/allocations" | jq --exit-status --raw-output 'max_by(.CreateIndex).ID'; }
pool_is_empty() { admin rados --pool rbd ls >objects && ! grep -vxE 'rbd_(directory|info|trash)' objects; }

# Takes more options for the agent.
# shellcheck disable=SC2120
start_nomad_server() {
  nomad agent -config "$root/tests/nomad/agent.hcl" "$@" -server -bootstrap-expect 1 -data-dir "$PWD/server" >server.log 2>&1 &
  await 60 nomad acl bootstrap -json
  NOMAD_TOKEN=$(jq --raw-output .SecretID <<<"$awaited")
  export LAB_NOMAD_TOKEN=$NOMAD_TOKEN
  # A client that comes before the server has its key waits up to 30 s to try again.
  await 60 holds operator/keyring/keys 'length > 0'
}

# Takes the monitor's address.
prepare_plugins() {
  local job
  echo "[{\"clusterID\": \"east\", \"monitors\": [\"$1\"]}]" >config.json
  nomad var put rbd-csi/config json=@config.json >/dev/null
  nomad var put rbd-csi/credentials/east userID=@ceph/userID userKey=@ceph/userKey >/dev/null
  for job in rbd-csi-controller rbd-csi-node; do
    nomad acl policy apply -namespace default -job "$job" "$job" "$shipped/policy.hcl" >/dev/null
  done
}

# Usage: run_plugin controller|node IMAGE [OPTION...]
run_plugin() { nomad job run -detach -var "image=$2" -var 'clusters=["east"]' "${@:3}" "$shipped/$1.nomad.hcl" >/dev/null; }
