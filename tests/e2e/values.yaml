config:
  existing: {name: foreign, key: clusters-json}
cephConf: |
  [client]
  client_mount_timeout = 60
  rados_mon_op_timeout = 60
credentials:
  east: {controllerSecret: east-controller, nodeSecret: east-node}
classSecrets:
  namespaces:
    rbd-csi: [ceph-team]
encryption:
  kms: {wrapped: {encryptionKMSType: metadata}}
features:
  groupSnapshots: true
