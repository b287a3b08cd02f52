{{- range include "rbd-csi.credentials" . | fromJson }}
{{- if .userKey }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .secret }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "rbd-csi.allLabels" $ | nindent 4 }}
  {{- if .encryptionPassphrase }}
  # Without the passphrase, the volumes that outlive the release could not be opened.
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
data:
  {{- range $key, $value := omit . "secret" }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
{{- end }}
