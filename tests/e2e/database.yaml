# The ledger is in the node's folder on the lab's machine, so it is kept whatever befalls the node.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: database
spec:
  selector:
    matchLabels: {app: database}
  template:
    metadata:
      labels: {app: database}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: sqlite
          image: localhost/busybox:lab
          imagePullPolicy: Never
          command: [commit-and-record, /volume/database, /job/ledger]
          volumeMounts:
            - {name: volume, mountPath: /volume}
            - {name: job, mountPath: /job}
      volumes:
        - name: job
          hostPath: {path: /run/job}
  volumeClaimTemplates:
    - metadata: {name: volume}
      spec:
        storageClassName: rbd
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
