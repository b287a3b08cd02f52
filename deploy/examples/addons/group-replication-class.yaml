apiVersion: replication.storage.openshift.io/v1alpha1
kind: VolumeGroupReplicationClass
metadata:
  name: rbd
spec:
  provisioner: stateless.rbd.csi
  parameters:
    clusterID: east
    pool: rbd
    replication.storage.openshift.io/group-replication-secret-name: ceph-east
    replication.storage.openshift.io/group-replication-secret-namespace: rbd-csi
