image: {repository: localhost/rbd-csi, tag: lab, pullPolicy: Never}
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

# The rest allows for an emulated CPU.
controller:
  leaderElection: {leaseDuration: 120s, renewDeadline: 100s, retryPeriod: 15s}
probes:
  startup: {periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 90}
  liveness: {periodSeconds: 60, timeoutSeconds: 50}
  readiness: {periodSeconds: 30, timeoutSeconds: 25}
sidecars:
  registry: localhost
  provisioner: {image: "csi-provisioner:lab", extraArgs: [--retry-interval-max=15s]}
  attacher: {image: "csi-attacher:lab", extraArgs: [--retry-interval-max=15s]}
  resizer: {image: "csi-resizer:lab", extraArgs: [--retry-interval-max=15s]}
  snapshotter: {image: "csi-snapshotter:lab", extraArgs: [--retry-interval-max=15s]}
  registrar: {image: "csi-node-driver-registrar:lab"}
