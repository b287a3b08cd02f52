# One cluster whose Secret the chart makes, and more classes on it.
image:
  repository: registry.example/rbd-csi
ceph:
  clusterID: east
  monitors: [192.0.2.1, 192.0.2.2, 192.0.2.3]
  # Keep a real one out of your files, with --set-file ceph.userKey=FILE.
  userKey: AQAAAAAAAAAAABAAAAECAwQFBgcICQoLDA0ODw==
  pool: rbd
  defaultClass: true
storageClasses:
  rbd-xfs: {clusterID: east, pool: rbd, fsType: xfs, mountOptions: [discard]}
  rbd-archive:
    clusterID: east
    pool: rbd
    reclaimPolicy: Retain
    volumeBindingMode: WaitForFirstConsumer
    parameters: {dataPool: rbd-ec, objectSize: 8388608, tryOtherMounters: true}
