# One cluster and one Secret. The plain manifests are made from this.
image:
  repository: registry.example/rbd-csi
config:
  clusters:
    - clusterID: east
      monitors: [192.0.2.1, 192.0.2.2, 192.0.2.3]
credentials:
  east:
    secret: ceph-east
