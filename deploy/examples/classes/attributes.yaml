# A claim takes these limits, also while in use, through spec.volumeAttributesClassName. Kubernetes 1.34 or later.
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: rbd-limited
driverName: stateless.rbd.csi
parameters:
  maxIops: "500"
  maxBps: "104857600"
