image:
  # Required. Build deploy/Containerfile and push it to a registry of yours.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  # As sha256:…, which wins over the tag. A sidecar's image takes one after an @.
  digest: ""
  # Also for the sidecars.
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# One cluster, its key and one pool. This stands for an entry in each of config.clusters, credentials, storageClasses
# and snapshotClasses, and can be used beside them.
ceph:
  # Every volume's ID has it, so never change it.
  clusterID: ceph
  monitors: []
  userID: csi
  userKey: ""
  pool: ""
  className: rbd
  # Whether claims and snapshots that name no class get these.
  defaultClass: false

# By name. Only clusterID and pool are needed, and the rest shows the defaults. `parameters` takes any other.
#   fast: {clusterID: east, pool: nvme, fsType: ext4, default: false, reclaimPolicy: Delete, volumeBindingMode: Immediate,
#          allowVolumeExpansion: true, mountOptions: [], allowedTopologies: [], parameters: {}, labels: {}, annotations: {}}
storageClasses: {}
#   rbd: {default: false, deletionPolicy: Delete, parameters: {}, labels: {}, annotations: {}}
snapshotClasses: {}

test:
  # The classes that `helm test` writes to. If empty, those of this chart that delete their volumes.
  storageClasses: []

# For every object and pod.
commonLabels: {}

# To take over from ceph-csi, set both to what it had.
driverName: stateless.rbd.csi
instanceID: default
csiDriver:
  # False leaves the CSIDriver object to its present owner.
  create: true

# Goes on each image, beside the names of PVC and PV.
clusterName: ""
# How long a deleted volume can be undeleted, if its class does not say, such as 72h.
retention: ""
# A writer that has vanished is always shut out before its volume is staged elsewhere or deleted.
# This shuts it out sooner, when the volume is detached: true, false, or auto for wherever
# `credentials` serve requests. See docs/fencing.md.
fencing: auto

config:
  # The entries of config.json, such as {clusterID: east, monitors: [192.0.2.1]}.
  clusters: []
  # In place of `clusters`: a ConfigMap that somebody else owns. It need not exist yet.
  existing:
    name: ""
    key: config.json

clusterMapping:
  # The entries of cluster-mapping.json.
  mappings: []
  # In place of `mappings`, as above.
  existing:
    name: ""
    key: cluster-mapping.json

# The text of ceph.conf, for client settings.
cephConf: ""

# For each clusterID, a Secret in the release's namespace. It need not exist yet.
# It may also hold encryptionPassphrase and vaultToken.
#   east: {secret: ceph-east}
#   west: {controllerSecret: west-provisioner, nodeSecret: west-node, userIDKey: userID, userKeyKey: userKey}
# With the key itself, the chart makes the Secret.
#   north: {userID: csi, userKey: AQ…, encryptionPassphrase: …}
credentials: {}
# Whether `credentials` stand in when a request brings no Secret, or an empty one: true, false, or auto
# for unless `classSecrets` reach beyond the release's namespace. Background jobs, listings and rbd-nbd use them either way.
credentialsForRequests: auto

# The Secrets that classes and PVs name. The sidecars can read no others.
classSecrets:
  # For each namespace, the Secrets' names. An empty list stands for all in it.
  namespaces: {}
  # Every Secret of the cluster, for classes that take the namespace from the PVC.
  all: false

encryption:
  # The entries of the KMS config by ID, such as {wrapped: {encryptionKMSType: metadata}}.
  kms: {}
  # In place of `kms`: a ConfigMap that somebody else owns, with the whole file under one key.
  existing:
    name: ""
    key: config.json
  # In place of either: a ConfigMap with an entry under each key, such as csi-kms-connection-details.
  entriesConfigMap: ""
  # The Secrets in the release's namespace that entries name.
  secrets: []
  # Gives the pods the token that aws-sts-metadata logs in with.
  awsIdentityToken: false
  # Where the driver may read the objects of the claims' owners: every ConfigMap, and what is named here.
  tenants:
    namespaces: []
    all: false
    secrets: [ceph-csi-kms-token]
    # It may ask for tokens of these.
    serviceAccounts: [ceph-csi-vault-sa]

topology:
  # The node labels that make up a node's topology.
  domainLabels: []

readAffinity:
  enabled: false
  crushLocationLabels: []

# What is off has neither a sidecar nor permissions.
features:
  # The next two need the snapshot controller and its CRDs, which this chart does not install.
  snapshots: true
  groupSnapshots: false
  # Growth and VolumeAttributesClasses.
  resizing: true
  # Replication, network fences, reclaiming space and key rotation. It needs the csi-addons controller and its CRDs.
  csiAddons: false
  # The service that backup tools ask for changed blocks. It needs `snapshots`, and the SnapshotMetadataService CRD.
  changedBlocks: false
  # The scheduler then holds back a pod whose new volume is larger than its pool's free space. It needs `credentials`.
  capacity: false

changedBlocks:
  # What backup tools must have their tokens made for. The driver's name, if empty.
  audience: ""
  # A Secret of the type kubernetes.io/tls for the Service's name, and its CA in PEM. If empty, the chart makes both.
  tlsSecret: ""
  caCert: ""

# The only pods that may call the csi-addons sidecars.
csiAddonsController:
  namespace: csi-addons-system
  podLabels:
    app.kubernetes.io/name: csi-addons

log:
  level: 0
  format: text

controller:
  replicas: 2
  extraArgs: []
  # For the driver, as a container's env.
  extraEnv: []
  # For a Ceph that only the nodes' own network reaches.
  hostNetwork: false
  # Serves /metrics and /healthz. The sidecars take the seven ports after it.
  port: 9680
  leaderElection:
    leaseDuration: 60s
    renewDeadline: 40s
    retryPeriod: 10s
  # Null leaves it to the platform, as OpenShift wants.
  runAsUser: 65532
  resources:
    requests: {cpu: 25m, memory: 64Mi}
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}

node:
  extraArgs: []
  extraEnv: []
  kubeletDir: /var/lib/kubelet
  # On the host's network. Serves /metrics and /healthz. The sidecars take the two ports after it,
  # csi-addons' in a pod of its own.
  port: 9690
  updateStrategy:
    type: RollingUpdate
  # Set no memory limit with rbd-nbd: its daemons run in this container.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  affinity: {}
  podLabels: {}
  podAnnotations: {}

sidecars:
  registry: registry.k8s.io/sig-storage
  # How long a sidecar waits for one call to the driver.
  timeout: 150s
  provisioner:
    image: csi-provisioner:v6.3.0
    extraArgs: []
    resources:
      requests: {cpu: 20m, memory: 32Mi}
  attacher:
    image: csi-attacher:v4.12.0
    extraArgs: []
    resources:
      requests: {cpu: 20m, memory: 32Mi}
  resizer:
    image: csi-resizer:v2.2.0
    extraArgs: []
    resources:
      requests: {cpu: 20m, memory: 32Mi}
  snapshotter:
    image: csi-snapshotter:v8.6.0
    extraArgs: []
    resources:
      requests: {cpu: 20m, memory: 32Mi}
  snapshotMetadata:
    image: csi-snapshot-metadata:v1.1.0
    extraArgs: []
    resources:
      requests: {cpu: 10m, memory: 32Mi}
  registrar:
    image: csi-node-driver-registrar:v2.17.0
    extraArgs: []
    resources:
      requests: {cpu: 5m, memory: 16Mi}
  csiAddons:
    # A whole name, as it is not in `registry`.
    image: quay.io/csiaddons/k8s-sidecar:v0.14.0
    extraArgs: []
    resources:
      requests: {cpu: 10m, memory: 32Mi}

# The timing of every container's probes. Liveness is slow to give up, since a restart stalls rbd-nbd volumes.
probes:
  startup: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 60}
  liveness: {periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 5}
  readiness: {periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 2}

monitoring:
  # These two need the Prometheus operator's CRDs.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
