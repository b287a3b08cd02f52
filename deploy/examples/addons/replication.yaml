apiVersion: replication.storage.openshift.io/v1alpha1
kind: VolumeReplication
metadata:
  name: data
spec:
  volumeReplicationClass: rbd
  replicationState: primary
  # True lets a secondary discard what it wrote after a forced failover.
  autoResync: false
  dataSource:
    kind: PersistentVolumeClaim
    name: data
