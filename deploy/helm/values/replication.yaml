# One of two sites, for deploy/examples/addons. The other has the same clusterID, with its own monitors and key.
image:
  repository: registry.example/rbd-csi
config:
  clusters:
    - clusterID: east
      monitors: [192.0.2.1]
credentials:
  east: {secret: ceph-east}
# The csi-addons sidecar takes no class without a Secret.
classSecrets:
  namespaces:
    rbd-csi: [ceph-east]
features:
  csiAddons: true
