# All claims with the label, at one instant.
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshot
metadata:
  name: database
spec:
  volumeGroupSnapshotClassName: rbd
  source:
    selector:
      matchLabels:
        app: database
