# shellcheck shell=bash
# Inside `isolate`: what must hold for the database of `commit-and-record` while it moves between two nodes.
# shellcheck source=scripts/lab/e2e-nodes.sh
source "$(dirname "${BASH_SOURCE[0]}")/e2e-nodes.sh"

commits_on() { grep -sc . "$RBD_CSI_LAB/$1/ledger" || [[ -e $RBD_CSI_LAB/$1/ledger ]] || echo 0; }
has_more_commits() { (($(commits_on "$1") > $2)); }

# Usage: await_commits NODE COUNT
await_commits() { poll_seconds=0.5 await 900 has_more_commits "$1" $(($(commits_on "$1") + $2 - 1)); }

# Takes a command that runs `read-commits`. Leaves their number in $acknowledged.
check_commits() {
  sort "$RBD_CSI_LAB"/node?/ledger >acknowledged
  "$@" >stored
  prints ok head -n 1 stored || fail "SQLite finds damage"
  sort stored | comm -23 acknowledged - >lost
  [[ ! -s lost ]] || fail "acknowledged commits are lost: $(head lost)"
  # shellcheck disable=SC2034
  acknowledged=$(wc -l <acknowledged)
}

checksum_of() { admin rbd export --no-progress "$1" - | cksum; }

# Usage: writes_nothing NODE IMAGE COMMAND...
# Holds the database on the node still while the command runs, so that any change to the image is another node's.
writes_nothing() {
  local mount before
  # shellcheck disable=SC2016
  mount=$(on "$1" 'findmnt --first-only --noheadings --output TARGET --source /dev/rbd$(ls /sys/bus/rbd/devices)')
  on "$1" "fsfreeze --freeze $mount"
  before=$(checksum_of "$2")
  "${@:3}"
  prints "$before" checksum_of "$2" || fail "the old node has written to the volume"
  on "$1" "fsfreeze --unfreeze $mount"
}

# Takes an image that is not mounted.
check_filesystem() {
  admin rbd export --no-progress "$1" filesystem
  e2fsck -fn filesystem >e2fsck.log 2>&1 || fail "$(<e2fsck.log)"
  rm filesystem
}
