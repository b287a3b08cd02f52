# Only raw block volumes have writers on several nodes, and a definition cannot say so. Use this one with
#   -ginkgo.focus='block volmode.*single volume from pods on different node'
# From deploy/examples/classes/storage-shared-block.yaml.
StorageClass: {FromExistingClassName: rbd-shared-block}
DriverInfo:
  Name: stateless.rbd.csi
  SupportedSizeRange: {Min: 1Gi}
  RequiredAccessModes: [ReadWriteMany]
  Capabilities: {persistence: true, block: true, multipods: true, RWX: true}
