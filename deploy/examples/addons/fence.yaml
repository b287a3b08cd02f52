# Shuts these addresses out of Ceph. Deleting the object does not let them back in; `Unfenced` does.
apiVersion: csiaddons.openshift.io/v1alpha1
kind: NetworkFence
metadata:
  name: lost-nodes
spec:
  networkFenceClassName: rbd
  fenceState: Fenced
  cidrs: [198.51.100.0/28]
