# A raw block volume on every node that lacks the label shared-disk.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shared-disk
spec:
  storageClassName: rbd-shared-block
  accessModes: [ReadWriteMany]
  volumeMode: Block
  resources:
    requests: {storage: 1Gi}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shared-disk
spec:
  selector:
    matchLabels: {app: shared-disk}
  template:
    metadata:
      labels: {app: shared-disk}
    spec:
      automountServiceAccountToken: false
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: shared-disk, operator: DoesNotExist}]
      containers:
        - name: holder
          image: localhost/busybox:lab
          imagePullPolicy: Never
          volumeDevices: [{name: disk, devicePath: /disk}]
      volumes:
        - name: disk
          persistentVolumeClaim: {claimName: shared-disk}
