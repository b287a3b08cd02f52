# In place of the RBD driver of Rook 1.20, in Rook's namespace, once its Driver object has been deleted.
# Its CSIDriver, ConfigMap and Secrets stay. docs/takeover.md has the usual way, which leaves the pods to Rook.
image:
  repository: registry.example/rbd-csi
driverName: rook-ceph.rbd.csi.ceph.com
csiDriver:
  create: false
config:
  existing: {name: ceph-csi-config, key: config.json}
clusterMapping:
  existing: {name: ceph-csi-config, key: cluster-mapping.json}
credentials:
  rook-ceph: {controllerSecret: rook-csi-rbd-provisioner, nodeSecret: rook-csi-rbd-node}
classSecrets:
  namespaces:
    rook-ceph: [rook-csi-rbd-provisioner]
