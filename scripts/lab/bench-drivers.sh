# shellcheck shell=bash disable=SC2034
# Starts the drivers with the same flags. Each function leaves NAME=ADDRESS,PID in `endpoint`.

same_flags=(--nodeid=bench --setmetadata=true --v=0)

# Usage: [config=FILE] start_rbd_csi NAME DIR FLAG...
start_rbd_csi() {
  local address=unix://$2/$1.sock
  "$RBD_CSI" --config="${config:-$RBD_CSI_LAB/config.json}" --endpoint="$address" "${same_flags[@]}" "${@:3}" >"$2/$1.log" 2>&1 &
  endpoint=$1=$address,$!
}

# Usage: start_ceph_csi DIR FLAG...
start_ceph_csi() {
  local address=unix://$1/ceph-csi.sock
  # It reads and writes fixed paths, so they get a scratch layer that ends with the namespace or the guest.
  mkdir -p "$1/etc" /tmp/csi/keys
  mount -t tmpfs none /tmp/csi/keys
  mount -t tmpfs none "$1/etc"
  mkdir "$1/etc"/{upper,work}
  mount -t overlay -o "lowerdir=/etc,upperdir=$1/etc/upper,workdir=$1/etc/work" none /etc
  install -D "$RBD_CSI_LAB/config.json" /etc/ceph-csi-config/config.json

  "$CEPHCSI" --type=rbd --drivername=rbd.csi.ceph.com --endpoint="$address" \
    --csi-addons-endpoint="unix://$1/ceph-csi-addons.sock" "${same_flags[@]}" "${@:2}" >"$1/ceph-csi.log" 2>&1 &
  endpoint=ceph-csi=$address,$!
}
