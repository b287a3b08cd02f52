{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "rbd-csi.metadata" (list $ "metrics") | fromYaml | merge (dict "labels" (deepCopy .labels)) | toYaml | nindent 2 }}
spec:
  # Gives job="rbd-csi", which the alerts look for.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "rbd-csi.labels" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
{{- end }}
{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "rbd-csi.metadata" (list $ "alerts") | fromYaml | merge (dict "labels" (deepCopy .labels)) | toYaml | nindent 2 }}
spec:
  {{- $.Files.Get "monitoring/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rbd-csi.metadata" (list $ "dashboard") | fromYaml | merge (dict "labels" (deepCopy .labels)) | toYaml | nindent 2 }}
data:
  rbd-csi.json: |
    {{- $.Files.Get "monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
