# The chart needs features.groupSnapshots.
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshotClass
metadata:
  name: rbd
driver: stateless.rbd.csi
deletionPolicy: Delete
