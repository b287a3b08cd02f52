# All claims with the label. None of them may have a VolumeReplication of its own.
apiVersion: replication.storage.openshift.io/v1alpha1
kind: VolumeGroupReplication
metadata:
  name: shop
spec:
  volumeGroupReplicationClassName: rbd
  volumeReplicationClassName: rbd
  replicationState: primary
  autoResync: false
  source:
    selector:
      matchLabels:
        app: shop
