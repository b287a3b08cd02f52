{{- define "rbd-csi.controllerRules" }}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
# A clone's source gets a finalizer.
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list, watch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch]}
# The UID of kube-system tells the cluster from another cluster that has a node of the same name.
# The command `recover` asks which of the claims' namespaces exist.
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
{{- if or .Values.topology.domainLabels .Values.features.capacity }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
{{- end }}
{{- if .Values.features.resizing }}
- {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [get, list, watch]}
{{- end }}
{{- if .Values.features.snapshots }}
# A restore's source gets a finalizer.
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, update]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, patch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
{{- end }}
{{- if .Values.features.groupSnapshots }}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotclasses], verbs: [get, list, watch]}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents], verbs: [get, list, watch, patch]}
- {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents/status], verbs: [update, patch]}
{{- end }}
{{- if .Values.features.changedBlocks }}
# It checks each caller's token, and that the caller may read the snapshots.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
- {apiGroups: [cbt.storage.k8s.io], resources: [snapshotmetadataservices], verbs: [get], resourceNames: [{{ quote .Values.driverName }}]}
{{- end }}
{{- if .Values.classSecrets.all }}
- {apiGroups: [""], resources: [secrets], verbs: [get]}
{{- end }}
{{- end }}

{{- define "rbd-csi.leaseRules" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
{{- end }}

{{- define "rbd-csi.capacityRules" }}
- {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, create, update, patch, delete]}
# To find the Deployment, which owns them.
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [apps], resources: [replicasets], verbs: [get]}
{{- end }}

{{- /* Takes the Secrets' names. */}}
{{- define "rbd-csi.secretRules" }}
- {apiGroups: [""], resources: [secrets], verbs: [get]{{ with . }}, resourceNames: {{ toJson . }}{{ end }}}
{{- end }}

{{- $ours := dict "root" . "component" "controller" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rbd-csi.metadata" (list . "controller") | nindent 2 }}
{{- include "rbd-csi.grant" (merge (dict "name" "controller" "rules" (include "rbd-csi.controllerRules" .)) $ours) }}
{{- include "rbd-csi.grant" (merge (dict "name" "leases" "namespace" .Release.Namespace "rules" (include "rbd-csi.leaseRules" .)) $ours) }}
{{- if .Values.features.capacity }}
{{- include "rbd-csi.grant" (merge (dict "name" "capacity" "namespace" .Release.Namespace "rules" (include "rbd-csi.capacityRules" .)) $ours) }}
{{- end }}
{{- range $namespace, $names := .Values.classSecrets.namespaces }}
{{- include "rbd-csi.grant" (merge (dict "name" "secrets" "namespace" $namespace "rules" (include "rbd-csi.secretRules" $names)) $ours) }}
{{- end }}
