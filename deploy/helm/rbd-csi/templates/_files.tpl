{{/* The files that the driver reads. Each of these takes the root and a component. */}}

{{/* Empty if the component has no credentials. */}}
{{- define "rbd-csi.credentialSources" -}}
{{- $component := last . }}
{{- range $clusterID, $entry := (first .).Values.credentials }}
{{- with get $entry (printf "%sSecret" $component) | default $entry.secret }}
- secret:
    name: {{ quote . }}
    optional: true
    items:
      - key: {{ $entry.userIDKey | default "userID" | quote }}
        path: {{ printf "%s/userID" $clusterID | quote }}
      - key: {{ $entry.userKeyKey | default "userKey" | quote }}
        path: {{ printf "%s/userKey" $clusterID | quote }}
      {{- range list "encryptionPassphrase" "vaultToken" }}
      - key: {{ quote . }}
        path: {{ printf "%s/%s" $clusterID . | quote }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Optional sources let a pod start without them. With no subPath, the kubelet then brings each change. */}}
{{- define "rbd-csi.fileVolumes" -}}
{{- $root := first . }}
{{- $ours := printf "%s-config" (include "rbd-csi.name" $root) -}}
- name: config
  projected:
    sources:
      {{- range $file, $existing := dict "config.json" $root.Values.config.existing "cluster-mapping.json" $root.Values.clusterMapping.existing }}
      - configMap:
          name: {{ $existing.name | default $ours | quote }}
          optional: true
          items:
            - key: {{ empty $existing.name | ternary $file $existing.key | quote }}
              path: {{ $file }}
      {{- end }}
{{- with $root.Values.encryption }}
{{- if or .kms .existing.name }}
- name: kms-config
  configMap:
    name: {{ .existing.name | default $ours | quote }}
    optional: true
    items:
      - key: {{ empty .existing.name | ternary "kms.json" .existing.key | quote }}
        path: config.json
{{- end }}
{{- end }}
{{- if $root.Values.cephConf }}
- name: ceph-conf
  configMap:
    name: {{ $ours }}
    items:
      - key: ceph.conf
        path: ceph.conf
{{- end }}
{{- with include "rbd-csi.credentialSources" . }}
- name: credentials
  projected:
    defaultMode: 288 # 0440
    sources:
      {{- trim . | nindent 6 }}
{{- end }}
{{- end }}

{{- define "rbd-csi.fileMounts" -}}
- name: config
  mountPath: /etc/ceph-csi-config
  readOnly: true
{{- if or (first .).Values.encryption.kms (first .).Values.encryption.existing.name }}
- name: kms-config
  mountPath: /etc/ceph-csi-encryption-kms-config
  readOnly: true
{{- end }}
{{- if (first .).Values.cephConf }}
- name: ceph-conf
  mountPath: /etc/ceph
  readOnly: true
{{- end }}
{{- if include "rbd-csi.credentialSources" . }}
- name: credentials
  mountPath: /etc/rbd-csi/credentials
  readOnly: true
{{- end }}
{{- end }}
