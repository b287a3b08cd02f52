{{- if gt (int .Values.controller.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rbd-csi.metadata" (list . "controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "rbd-csi.componentLabels" (list . "controller") | nindent 6 }}
{{- end }}
