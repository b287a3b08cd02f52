# shellcheck shell=bash
# Inside `isolate`: shared by the scripts that talk to the lab's Kubernetes.
# shellcheck source=scripts/lab/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Nothing of the user's own clusters, proxies or caches is used.
export HOME=$RBD_CSI_LAB KUBECONFIG=$RBD_CSI_LAB/kubernetes/kubeconfig NO_PROXY='*' no_proxy='*'
unset "${!HELM_@}" "${!XDG_@}"

# Usage: field OBJECT JSONPATH [OPTION...]
field() { kubectl get "$1" --output "jsonpath={$2}" "${@:3}"; }

# Takes a folder of the snapshot CRDs.
install_snapshot_crds() {
  local file
  for file in "$1"/*snapshot.storage.k8s.io_*.yaml; do kubectl create --filename "$file" >/dev/null; done
  await 120 kubectl wait --for condition=Established customresourcedefinitions --all
}
