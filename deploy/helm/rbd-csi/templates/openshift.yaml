{{- /* OpenShift admits a pod only within the constraints that its account may use. */}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- range $component := list "controller" "node" }}
{{- $isNode := eq $component "node" }}
{{- $onHost := or $isNode $.Values.controller.hostNetwork }}
---
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ $.Release.Namespace }}-{{ include "rbd-csi.name" $ }}-{{ $component }}
  labels:
    {{- include "rbd-csi.allLabels" $ | nindent 4 }}
users:
  - system:serviceaccount:{{ $.Release.Namespace }}:{{ include "rbd-csi.name" $ }}-{{ $component }}
allowPrivilegedContainer: {{ $isNode }}
allowPrivilegeEscalation: {{ $isNode }}
allowHostDirVolumePlugin: {{ $isNode }}
allowHostPID: {{ $isNode }}
allowHostIPC: false
allowHostNetwork: {{ $onHost }}
allowHostPorts: {{ $onHost }}
readOnlyRootFilesystem: false
runAsUser: {type: {{ $isNode | ternary "RunAsAny" "MustRunAsNonRoot" }}}
seLinuxContext: {type: {{ $isNode | ternary "RunAsAny" "MustRunAs" }}}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: [{{ $isNode | ternary "*" "runtime/default" | quote }}]
volumes: [configMap, emptyDir, projected, secret{{ if $isNode }}, hostPath{{ end }}]
{{- end }}
{{- end }}
