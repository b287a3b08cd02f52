{{/* Starts the name of every object, and leaves room for the longest ending. */}}
{{- define "rbd-csi.name" -}}
{{ contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{/* For objects outside the release's namespace, where releases of one name would collide. */}}
{{- define "rbd-csi.globalName" -}}
{{ .Release.Namespace }}:{{ include "rbd-csi.name" . }}
{{- end }}

{{- define "rbd-csi.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* For objects and pods. A selector cannot be changed, so it gets only those above. */}}
{{- define "rbd-csi.allLabels" -}}
{{ merge (include "rbd-csi.labels" . | fromYaml) .Values.commonLabels | toYaml }}
{{- end }}

{{- define "rbd-csi.image" -}}
{{- with .Values.image -}}
{{ printf "%s:%s" .repository (.tag | default $.Chart.AppVersion) }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "rbd-csi.componentLabels" -}}
{{ include "rbd-csi.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root and the ending of the object's name. */}}
{{- define "rbd-csi.metadata" -}}
{{- $root := first . -}}
name: {{ include "rbd-csi.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "rbd-csi.allLabels" $root | nindent 2 }}
{{- end }}
