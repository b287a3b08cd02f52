# What Rook makes for a CephCluster, and classes of the kind that its users make.
apiVersion: csi.ceph.io/v1
kind: CephConnection
metadata: {name: rook-ceph, namespace: rook-ceph}
spec:
  monitors: ["192.0.2.1:3300"]
---
apiVersion: csi.ceph.io/v1
kind: ClientProfile
metadata: {name: rook-ceph, namespace: rook-ceph}
spec:
  cephConnectionRef: {name: rook-ceph}
  rbd:
    cephCsiSecrets:
      controllerPublishSecret: {name: rook-csi-rbd-provisioner, namespace: rook-ceph}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: rbd}
provisioner: rook-ceph.rbd.csi.ceph.com
parameters:
  clusterID: rook-ceph
  pool: rbd
  imageFormat: "2"
  imageFeatures: layering
  mapOptions: ms_mode=prefer-crc
  csi.storage.k8s.io/fstype: ext4
  csi.storage.k8s.io/provisioner-secret-name: rook-csi-rbd-provisioner
  csi.storage.k8s.io/provisioner-secret-namespace: rook-ceph
  csi.storage.k8s.io/node-stage-secret-name: rook-csi-rbd-node
  csi.storage.k8s.io/node-stage-secret-namespace: rook-ceph
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata: {name: rbd}
driver: rook-ceph.rbd.csi.ceph.com
deletionPolicy: Delete
parameters:
  clusterID: rook-ceph
  csi.storage.k8s.io/snapshotter-secret-name: rook-csi-rbd-provisioner
  csi.storage.k8s.io/snapshotter-secret-namespace: rook-ceph
