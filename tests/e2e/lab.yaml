# The lab's images, and patience with an emulated CPU.
image: {repository: localhost/rbd-csi, tag: lab, pullPolicy: Never}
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
  snapshotMetadata: {image: "csi-snapshot-metadata:lab"}
