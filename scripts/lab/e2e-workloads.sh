# shellcheck shell=bash
# Inside `e2e-cluster`: pods that write to their claims, and what else the stories share.
# shellcheck source=scripts/lab/kubernetes.sh
source "$(dirname "${BASH_SOURCE[0]}")/kubernetes.sh"

# shellcheck disable=SC2034
examples=$root/deploy/examples data=$root/tests/e2e poll_seconds=3 patience=600

eventually() { await "$patience" "$@"; }
create() { kubectl create --filename "$1" >/dev/null; }
inside() { kubectl exec "$1" -- sh -ec "$2"; }

ours() { kubectl --namespace rbd-csi "$@"; }

# Usage: claim NAME CLASS [MODE [SIZE [SNAPSHOT]]]
claim() {
  jq --null-input --arg name "$1" --arg class "$2" --arg mode "${3:-Filesystem}" --arg size "${4:-1Gi}" --arg snapshot "${5:-}" '{
    apiVersion: "v1", kind: "PersistentVolumeClaim", metadata: {name: $name},
    spec: {storageClassName: $class, volumeMode: $mode, accessModes: ["ReadWriteOnce"], resources: {requests: {storage: $size}}}
  } | if $snapshot == "" then . else .spec.dataSource = {apiGroup: "snapshot.storage.k8s.io", kind: "VolumeSnapshot", name: $snapshot} end' |
    create -
}

handle_of() { field "pv/$(field "pvc/$1" .spec.volumeName)" .spec.csi.volumeHandle; }
image_of() { handle_of "$1" | sed 's/.*[:/]//'; }

# Usage: chart_with_defaults install|upgrade [OPTION...]
# The manual's one command, with the lab's images.
chart_with_defaults() {
  helm "$1" rbd-csi "$root/deploy/helm/rbd-csi" --namespace rbd-csi --create-namespace --values "$data/images.yaml" \
    --set ceph.clusterID=east,ceph.monitors=192.0.2.1,ceph.pool=rbd --set-file "ceph.userKey=$RBD_CSI_LAB/ceph/userKey" \
    --wait --timeout 20m "${@:2}" >/dev/null
}

leftovers() {
  local pool
  for pool; do admin rados --pool "$pool" ls || exit; done | sed -E '/^rbd_(directory|info|trash|group_directory)$/d'
}

# Takes the pools, which must end empty.
await_nothing_left() {
  eventually prints '' kubectl get pv,volumeattachments,volumesnapshotcontents,volumegroupsnapshotcontents --output name
  eventually prints '' leftovers "$@"
}

start_writers() {
  local name
  for name; do
    jq --null-input --arg name "$name" --arg mode "$(field "pvc/$name" .spec.volumeMode)" --from-file "$data/writer.jq" | create -
  done
  await_progress "$@"
}

blocks_written() { kubectl logs --tail 1 "$1" 2>/dev/null | grep -xE '[0-9]+' || echo 0; }
has_written() { (($(blocks_written "$1") >= $2)); }

longest_gap() {
  kubectl logs --timestamps "$1" | cut -d ' ' -f 1 | date --file - +%s |
    awk 'NR > 1 && $1 - last > gap { gap = $1 - last } { last = $1 } END { print gap }'
}

await_progress() {
  local name
  for name; do eventually has_written "$name" $(($(blocks_written "$name") + 3)); done
}

# A writer succeeds only if no I/O has failed, and all that it ever wrote is still there.
finish_writers() {
  local name
  for name; do inside "$name" 'kill -USR1 1'; done
  for name; do eventually prints Succeeded field "pod/$name" .status.phase; done
}

report_writers() {
  local name
  for name; do echo "         $name: $(blocks_written "$name") blocks, at most $(longest_gap "$name") s apart"; done
}

# In bytes, as arithmetic.
size_of() { inside "$1" 'if [ -b /volume ]; then blockdev --getsize64 /volume; else stat -fc "%b * %S" /volume; fi'; }
has_grown() { (($(size_of "$1") > 1800 << 20)) || fail "$1 has not grown to 2 GiB"; }

# Takes the driver's namespace.
diagnose() {
  kubectl get pods,pvc,pv,volumeattachments,volumesnapshots,csistoragecapacities --all-namespaces
  kubectl events --all-namespaces --types Warning | tail -n 30
  kubectl get pods --namespace "$1" --output name | xargs -rn 1 kubectl logs --namespace "$1" --all-containers --prefix --tail 15
}
