# shellcheck shell=bash
# Inside `isolate`: the guests node1 and node2, and what can befall them. Each has a folder of its name in the lab.
# They boot $GUEST_KERNEL, and run the command line $NODE_PROGRAM.
# shellcheck source=scripts/lab/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read -ra nodes <<<"${NODES:-node1}"

address_of() { echo "192.0.2.$((${1#node} + 1))"; }
other_than() { echo "node$((3 - ${1#node}))"; }

# Documentation addresses, on a link that leads only to the guests and their pods.
link_nodes() {
  local node
  ip link add name lab0 address 52:54:00:00:00:01 type bridge
  ip address add 192.0.2.1/24 dev lab0
  ip link set lab0 up
  for node in "${nodes[@]}"; do
    ip tuntap add "$node" mode tap
    ip link set "$node" master lab0 up
    ip route add "198.51.100.$(((${node#node} - 1) * 128))/25" via "$(address_of "$node")"
  done
}

# Takes a folder, which becomes every node's /var/lib.
make_disks() {
  local node
  for node in "${nodes[@]}"; do
    mkdir "$RBD_CSI_LAB/$node"
    mkfs.ext4 -q -E assume_storage_prezeroed -d "$1" "$RBD_CSI_LAB/$node/disk" 6G >/dev/null
  done
}

boot() {
  tune_guests
  # shellcheck disable=SC2086
  GUEST_JOB=$RBD_CSI_LAB/$1 GUEST_MEMORY=5G GUEST_SECONDS=28800 GUEST_CORES=$((${#nodes[@]} > 1 && $(nproc) < 4 ? 1 : 2)) \
    "$root/scripts/lab/guest" "$GUEST_KERNEL" "$1" "$(address_of "$1")/24" \
    "$root/scripts/lab/e2e-node" "$1" $NODE_PROGRAM >>"$RBD_CSI_LAB/$1/console.log" 2>&1 &
}

# Usage: on NODE SCRIPT
on() {
  local reply
  reply=$(printf 'bash -ec %q </dev/null 2>&1; echo "status $?"; exit\n' "$2" | timeout 300 busybox nc "$(address_of "$1")" 7000)
  printf %s "${reply%status *}"
  [[ ${reply##*status } == 0 ]]
}

signal_guest() { kill "-$2" "$(<"$RBD_CSI_LAB/$1/qemu.pid")"; }

# Usage: lose NODE killed|cut-off|frozen|estranged
# An estranged node has lost only the orchestrator. It still reaches Ceph, and goes on writing.
lose() {
  case $2 in
  killed) signal_guest "$1" KILL ;;
  cut-off) ip link set "$1" nomaster ;;
  frozen) signal_guest "$1" STOP ;;
  estranged) on "$1" 'ip route add blackhole 203.0.113.1' ;;
  esac
}

# Takes the same.
bring_back() {
  case $2 in
  killed) boot "$1" ;;
  cut-off) ip link set "$1" master lab0 ;;
  frozen) signal_guest "$1" CONT ;;
  estranged) on "$1" 'ip route delete blackhole 203.0.113.1' ;;
  esac
}

# A node that has just booted has not loaded the module.
has_no_device() { prints '' on "$1" '[[ ! -e /sys/bus/rbd ]] || ls /sys/bus/rbd/devices'; }
