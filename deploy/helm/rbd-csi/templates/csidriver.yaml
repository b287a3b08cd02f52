{{- if .Values.csiDriver.create }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName | quote }}
  labels:
    {{- include "rbd-csi.allLabels" . | nindent 4 }}
spec:
  attachRequired: true
  fsGroupPolicy: File
  {{- /* For volumes that are restricted to service accounts. An older Kubernetes does not let it be changed. */}}
  {{- $present := dig "spec" "podInfoOnMount" true (lookup "storage.k8s.io/v1" "CSIDriver" "" .Values.driverName) }}
  podInfoOnMount: {{ or $present (semverCompare ">=1.29.0-0" .Capabilities.KubeVersion.Version) }}
  seLinuxMount: true
  storageCapacity: {{ .Values.features.capacity }}
{{- end }}
