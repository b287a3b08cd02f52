apiVersion: v2
name: rbd-csi
description: A stateless CSI driver for Ceph RBD
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
keywords: [ceph, rbd, csi, storage]
