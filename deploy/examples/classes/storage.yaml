# ext4 on krbd, with the key from the chart's `credentials`.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: rbd
provisioner: stateless.rbd.csi
allowVolumeExpansion: true
parameters:
  clusterID: east
  pool: rbd
