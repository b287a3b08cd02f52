{{/* A role and its binding. Takes root, component, name, rules, and a namespace unless it is for the whole cluster. */}}
{{- define "rbd-csi.grant" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- $name := printf "%s-%s" (include "rbd-csi.globalName" .root) .name }}
{{- $metadata := dict "name" $name "labels" (include "rbd-csi.allLabels" .root | fromYaml) }}
{{- with .namespace }}
{{- $_ := set $metadata "namespace" . }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- trim .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "rbd-csi.name" .root }}-{{ .component }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{/* Not empty if a node may have to read its labels. Somebody else's config can turn read affinity on at any time. */}}
{{- define "rbd-csi.nodeReadsLabels" -}}
{{- if or .Values.topology.domainLabels .Values.features.capacity .Values.readAffinity.enabled .Values.config.existing.name }}true{{ end }}
{{- range .Values.config.clusters }}
{{- if dig "readAffinity" "enabled" false . }}true{{ end }}
{{- end }}
{{- end }}

{{/* Not empty if a node's pod may have to use its service account, which is also its login to Vault. */}}
{{- define "rbd-csi.nodeNeedsToken" -}}
{{- include "rbd-csi.nodeReadsLabels" . }}
{{- with .Values.encryption }}
{{- if or .kms .existing.name .entriesConfigMap }}true{{ end }}
{{- end }}
{{- end }}
