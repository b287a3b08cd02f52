apiVersion: replication.storage.openshift.io/v1alpha1
kind: VolumeGroupReplicationClass
metadata:
  name: rbd
spec:
  provisioner: stateless.rbd.csi
  parameters:
    clusterID: east
    pool: rbd
    # After a forced failover, each volume is as of its own last mirror snapshot. Without this, a group takes one volume.
    groupConsistency: perVolume
    replication.storage.openshift.io/group-replication-secret-name: ceph-east
    replication.storage.openshift.io/group-replication-secret-namespace: rbd-csi
