# In place of Rook's RBD driver, in Rook's namespace. Rook keeps its ConfigMaps and Secrets.
image:
  repository: registry.example/rbd-csi
driverName: rook-ceph.rbd.csi.ceph.com
csiDriver:
  create: false
config:
  existing: {name: rook-ceph-csi-config, key: csi-cluster-config-json}
clusterMapping:
  existing: {name: rook-ceph-csi-mapping-config, key: csi-mapping-config-json}
credentials:
  rook-ceph: {controllerSecret: rook-csi-rbd-provisioner, nodeSecret: rook-csi-rbd-node}
classSecrets:
  namespaces:
    rook-ceph: [rook-csi-rbd-provisioner]
