# For ReadWriteMany raw block volumes. With exclusive-lock, the nodes would take turns.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: rbd-shared-block
provisioner: stateless.rbd.csi
allowVolumeExpansion: true
parameters:
  clusterID: east
  pool: rbd
  imageFeatures: layering
