# shellcheck shell=bash
# Shared by the demo and the tests.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PATH=$PATH:/usr/sbin:/sbin

# What it takes to build the driver, run Ceph and mount through rbd-fuse.
# shellcheck disable=SC2034
demo_packages=(
  gcc libc6-dev librados-dev librbd-dev ceph-common ceph-mgr ceph-mon ceph-osd rbd-fuse
  e2fsprogs xfsprogs iproute2 util-linux mount procps jq
)

as_root() {
  if ((EUID == 0)); then "$@"; else sudo -- "$@"; fi
}

# Installs those of the Debian packages that are missing.
install_packages() {
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing with apt-get: ${missing[*]}"
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Runs cargo with the arguments and prints the path of the program it built for target $1.
cargo_program() {
  local target=$1
  shift
  (cd "$root" && cargo "$@" --locked --message-format=json-render-diagnostics) |
    jq -ers --arg target "$target" 'map(select(.target.name? == $target and .executable) | .executable) | last'
}
