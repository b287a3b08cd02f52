{{- /*
For each class, a pod writes to a new volume and reads that back. The driver's image has no shell, so the data is a
small filesystem in a file: it is written past the cache, and has checksums. The claim goes with the pod.
*/}}
{{- $names := .Values.test.storageClasses }}
{{- if not $names }}
{{- range $name, $class := include "rbd-csi.storageClasses" . | fromJson }}
{{- if ne (.reclaimPolicy | default "") "Retain" }}
{{- $names = append $names $name }}
{{- end }}
{{- end }}
{{- end }}

{{- define "rbd-csi.testContainer" -}}
image: {{ include "rbd-csi.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "rbd-csi.unprivileged" . }}
volumeMounts:
  - name: volume
    mountPath: /volume
{{- end }}

{{- range $names }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "rbd-csi.metadata" (list $ (printf "test-%s" .)) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- with $.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  nodeSelector: {{ toJson $.Values.node.nodeSelector }}
  securityContext:
    {{- include "rbd-csi.ordinaryUser" $ | nindent 4 }}
  initContainers:
    - name: write
      command: [mkfs.ext4, -D, -b, "4096", -O, metadata_csum, /volume/test, 16M]
      {{- include "rbd-csi.testContainer" $ | nindent 6 }}
  containers:
    - name: read
      command: [e2fsck, -fn, /volume/test]
      {{- include "rbd-csi.testContainer" $ | nindent 6 }}
  volumes:
    - name: volume
      ephemeral:
        volumeClaimTemplate:
          spec:
            storageClassName: {{ quote . }}
            accessModes: [ReadWriteOnce]
            resources:
              requests: {storage: 1Gi}
{{- end }}
