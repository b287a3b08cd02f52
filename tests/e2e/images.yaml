# The lab's images.
image: {repository: localhost/rbd-csi, tag: lab, pullPolicy: Never}
sidecars:
  registry: localhost
  provisioner: {image: "csi-provisioner:lab"}
  attacher: {image: "csi-attacher:lab"}
  resizer: {image: "csi-resizer:lab"}
  snapshotter: {image: "csi-snapshotter:lab"}
  registrar: {image: "csi-node-driver-registrar:lab"}
