# shellcheck shell=bash
# Inside `e2e-cluster`: pods that write to their claims, and what else the stories share.
# shellcheck source=scripts/lab/kubernetes.sh
source "$(dirname "${BASH_SOURCE[0]}")/kubernetes.sh"

# shellcheck disable=SC2034
examples=$root/deploy/examples data=$root/tests/e2e poll_seconds=3 patience=600

eventually() { await "$patience" "$@"; }
create() { kubectl create --filename "$1" >/dev/null; }
inside() { kubectl exec "$1" -- sh -ec "$2"; }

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
