# The data pool needs allow_ec_overwrites.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: rbd-erasure-coded
provisioner: stateless.rbd.csi
allowVolumeExpansion: true
parameters:
  clusterID: east
  pool: rbd
  dataPool: rbd-data
