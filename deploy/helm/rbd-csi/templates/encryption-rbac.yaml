{{- /* These two take `encryption` and its `tenants`. */}}
{{- define "rbd-csi.kmsRules" }}
{{- with .entriesConfigMap }}
- {apiGroups: [""], resources: [configmaps], verbs: [get], resourceNames: [{{ quote . }}]}
{{- end }}
{{- with .secrets }}
{{- include "rbd-csi.secretRules" . }}
{{- end }}
{{- end }}

{{- define "rbd-csi.tenantRules" }}
- {apiGroups: [""], resources: [configmaps], verbs: [get]}
{{- with .secrets }}
{{- include "rbd-csi.secretRules" . }}
{{- end }}
{{- with .serviceAccounts }}
- {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create], resourceNames: {{ toJson . }}}
{{- end }}
{{- end }}

{{- $tenants := .Values.encryption.tenants }}
{{- range $component := list "controller" "node" }}
{{- $ours := dict "root" $ "component" $component }}
{{- with include "rbd-csi.kmsRules" $.Values.encryption }}
{{- include "rbd-csi.grant" (merge (dict "name" (printf "%s-kms" $component) "namespace" $.Release.Namespace "rules" .) $ours) }}
{{- end }}
{{- $grant := merge (dict "name" (printf "%s-tenants" $component) "rules" (include "rbd-csi.tenantRules" $tenants)) $ours }}
{{- if $tenants.all }}
{{- include "rbd-csi.grant" $grant }}
{{- else }}
{{- range $tenants.namespaces }}
{{- include "rbd-csi.grant" (merge (dict "namespace" .) $grant) }}
{{- end }}
{{- end }}
{{- end }}
