# Nodes need the chart's `credentials` for this, to reattach a volume after a restart.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: rbd-nbd
provisioner: stateless.rbd.csi
allowVolumeExpansion: true
parameters:
  clusterID: east
  pool: rbd
  mounter: rbd-nbd
