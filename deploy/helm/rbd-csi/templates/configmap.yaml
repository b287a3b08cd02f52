{{- $name := printf "%s-config" (include "rbd-csi.name" .) }}
{{- $data := dict }}
{{- $clusters := include "rbd-csi.clusters" . | fromJsonArray }}
{{- if not .Values.config.existing.name }}
{{- $_ := set $data "config.json" (toPrettyJson $clusters) }}
{{- else if $clusters }}
{{- fail "set the monitors or config.existing.name, not both" }}
{{- end }}
{{- with .Values.clusterMapping.mappings }}
{{- if $.Values.clusterMapping.existing.name }}
{{- fail "set clusterMapping.mappings or clusterMapping.existing.name, not both" }}
{{- end }}
{{- $_ := set $data "cluster-mapping.json" (toPrettyJson .) }}
{{- end }}
{{- with .Values.encryption }}
{{- if gt (len (compact (list .kms .existing.name .entriesConfigMap))) 1 }}
{{- fail "set only one of encryption.kms, encryption.existing.name and encryption.entriesConfigMap" }}
{{- end }}
{{- with .kms }}
{{- $_ := set $data "kms.json" (toPrettyJson .) }}
{{- end }}
{{- end }}
{{- with .Values.cephConf }}
{{- $_ := set $data "ceph.conf" (printf "%s\n" (trim .)) }}
{{- end }}
{{- /* Also with no data: an upgrade would delete the ConfigMap that the release had under this name. */}}
{{- if has $name (list .Values.config.existing.name .Values.clusterMapping.existing.name .Values.encryption.existing.name .Values.encryption.entriesConfigMap) }}
{{- fail (printf "%s is the name of this release's own ConfigMap; give the release another name" $name) }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rbd-csi.metadata" (list $ "config") | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
