{{- $readsLabels := include "rbd-csi.nodeReadsLabels" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rbd-csi.metadata" (list . "node") | nindent 2 }}
{{- if $readsLabels }}
{{- $rules := `- {apiGroups: [""], resources: [nodes], verbs: [get]}` }}
{{- include "rbd-csi.grant" (dict "root" . "component" "node" "name" "node" "rules" $rules) }}
{{- end }}
