# For a chart with features.groupSnapshots, features.capacity and topology.domainLabels. Use this one with
#   -ginkgo.focus='volumegroupsnapshottable|capacity provides|\] topology'
# From deploy/examples/classes/storage-zonal.yaml and deploy/examples/snapshots/group-class.yaml.
StorageClass: {FromExistingClassName: rbd-zonal}
GroupSnapshotClass: {FromExistingClassName: rbd}
DriverInfo:
  Name: stateless.rbd.csi
  SupportedSizeRange: {Min: 1Gi}
  TopologyKeys: [topology.stateless.rbd.csi/zone]
  Capabilities: {persistence: true, topology: true, capacity: true, groupSnapshot: true}
