# For one emulated node that runs everything.
controller:
  leaderElection: {leaseDuration: 120s, renewDeadline: 100s, retryPeriod: 15s}
probes:
  startup: {periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 90}
  liveness: {periodSeconds: 60, timeoutSeconds: 50}
  readiness: {periodSeconds: 30, timeoutSeconds: 25}
sidecars:
  provisioner: {extraArgs: [--retry-interval-max=15s]}
  attacher: {extraArgs: [--retry-interval-max=15s]}
  resizer: {extraArgs: [--retry-interval-max=15s]}
  snapshotter: {extraArgs: [--retry-interval-max=15s]}
