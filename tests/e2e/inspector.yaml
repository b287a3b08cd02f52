# A view of the node's processes, devices and cgroups, since the driver's image has no shell.
apiVersion: v1
kind: Pod
metadata:
  name: inspector
spec:
  hostPID: true
  hostNetwork: true
  automountServiceAccountToken: false
  containers:
    - name: inspector
      image: localhost/busybox:lab
      imagePullPolicy: Never
      securityContext: {privileged: true}
