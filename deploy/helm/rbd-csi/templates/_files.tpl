{{/* The files that the driver reads. Each of these takes the root and a component. */}}

{{/* Empty if the component has no credentials. */}}
{{- define "rbd-csi.credentialSources" -}}
{{- $component := last . }}
{{- range $clusterID, $entry := include "rbd-csi.credentials" (first .) | fromJson }}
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

{{/* Takes the root. Not empty if a request must bring its own Secret, as where tenants can make an empty one. */}}
{{- define "rbd-csi.requestsNeedSecrets" -}}
{{- with .Values }}
{{- if kindIs "bool" .credentialsForRequests }}
{{- if not .credentialsForRequests }}true{{ end }}
{{- else if or .classSecrets.all (omit .classSecrets.namespaces $.Release.Namespace) }}true{{ end }}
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
{{- if .awsIdentityToken }}
- name: oidc-token
  projected:
    sources:
      - serviceAccountToken: {path: oidc-token, audience: ceph-csi-kms, expirationSeconds: 3600}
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
{{- if (first .).Values.encryption.awsIdentityToken }}
- name: oidc-token
  mountPath: /run/secrets/tokens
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
