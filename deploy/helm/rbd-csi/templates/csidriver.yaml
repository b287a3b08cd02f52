{{- if .Values.csiDriver.create }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName | quote }}
  labels:
    {{- include "rbd-csi.labels" . | nindent 4 }}
spec:
  attachRequired: true
  fsGroupPolicy: File
  podInfoOnMount: false
  seLinuxMount: true
{{- end }}
