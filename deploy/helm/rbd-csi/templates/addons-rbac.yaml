{{- define "rbd-csi.addonsRules" }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
# It checks the token of each caller.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
{{- end }}

{{- /* The sidecar announces itself in a CSIAddonsNode, which belongs to its pod or DaemonSet. Takes the root and a component. */}}
{{- define "rbd-csi.addonsNodeRules" }}
- {apiGroups: [""], resources: [pods], verbs: [get]}
# Where owner references are policed, changing the owner takes `delete`.
- {apiGroups: [csiaddons.openshift.io], resources: [csiaddonsnodes], verbs: [get, watch, create, update, delete]}
{{- if and (eq (last .) "controller") (not (first .).Values.controller.hostNetwork) }}
- {apiGroups: [apps], resources: [replicasets], verbs: [get]}
{{- else }}
- {apiGroups: [apps], resources: [daemonsets/finalizers], verbs: [update], resourceNames: [{{ include "rbd-csi.name" (first .) }}-{{ last . }}-addons]}
{{- end }}
{{- end }}

{{- if .Values.features.csiAddons }}
{{- range $component := list "controller" "node" }}
{{- $ours := dict "root" $ "component" $component "name" (printf "%s-addons" $component) }}
{{- include "rbd-csi.grant" (merge (dict "rules" (include "rbd-csi.addonsRules" $)) $ours) }}
{{- include "rbd-csi.grant" (merge (dict "namespace" $.Release.Namespace "rules" (include "rbd-csi.addonsNodeRules" (list $ $component))) $ours) }}
{{- end }}

{{- /* On a node, the sidecar reads the PV's node-stage secret itself. */}}
{{- $ours := dict "root" . "component" "node" "name" "node-secrets" }}
{{- if .Values.classSecrets.all }}
{{- include "rbd-csi.grant" (merge (dict "rules" (include "rbd-csi.secretRules" list)) $ours) }}
{{- end }}
{{- range $namespace, $names := .Values.classSecrets.namespaces }}
{{- include "rbd-csi.grant" (merge (dict "namespace" $namespace "rules" (include "rbd-csi.secretRules" $names)) $ours) }}
{{- end }}
{{- end }}
