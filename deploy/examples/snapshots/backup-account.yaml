# What a backup tool needs to ask for the changed blocks of this namespace's snapshots. The chart needs features.changedBlocks.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: backup
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: backup
rules:
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create], resourceNames: [backup]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: backup
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: backup}
subjects:
  - {kind: ServiceAccount, name: backup}
