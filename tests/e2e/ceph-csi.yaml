# For ceph-csi's chart: the lab's cluster and images, and patience with an emulated CPU.
csiConfig: [{clusterID: east, monitors: ["192.0.2.1:3300"]}]
encryptionKMSConfig: {wrapped: {encryptionKMSType: metadata}}
secret: {create: true}
storageClass: {create: true, name: rbd, clusterID: east, pool: rbd, mapOptions: ms_mode=prefer-crc}
volumeSnapshotClass: {create: true, name: rbd, clusterID: east}
nodeplugin:
  plugin: {image: {repository: localhost/cephcsi, tag: lab}}
  registrar: {image: {repository: localhost/csi-node-driver-registrar, tag: lab}}
provisioner:
  replicaCount: 1
  provisioner:
    image: {repository: localhost/csi-provisioner, tag: lab}
    extraArgs: &patience [leader-election=false, retry-interval-max=15s, timeout=150s]
  attacher: {image: {repository: localhost/csi-attacher, tag: lab}, extraArgs: *patience}
  resizer: {image: {repository: localhost/csi-resizer, tag: lab}, extraArgs: *patience}
  snapshotter: {image: {repository: localhost/csi-snapshotter, tag: lab}, extraArgs: *patience}
