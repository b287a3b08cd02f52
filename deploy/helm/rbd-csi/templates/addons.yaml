{{- /*
The csi-addons sidecar takes calls from any valid token of the cluster, and has no way to name one account.
So a NetworkPolicy guards it. None applies on the host's network, where the driver may have to be; there the
sidecar gets a pod of its own, and reaches the driver through a socket on the host.
*/}}

{{- /* Takes the root, the pods' label, the sidecar's port, and the ports that stay open to all. */}}
{{- define "rbd-csi.addonsPolicy" }}
{{- $caller := (first .).Values.csiAddonsController }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rbd-csi.metadata" (slice . 0 2) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rbd-csi.componentLabels" (slice . 0 2) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote $caller.namespace }}
          podSelector:
            matchLabels:
              {{- toYaml $caller.podLabels | nindent 14 }}
      ports:
        - port: {{ index . 2 }}
    {{- with last . }}
    - ports:
        {{- range . }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
{{- end }}

{{- /* Up to the end of the pod's settings. Takes the root, the pods' label, and a component. */}}
{{- define "rbd-csi.addonsDaemonSet" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rbd-csi.metadata" (slice . 0 2) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rbd-csi.componentLabels" (slice . 0 2) | nindent 6 }}
  template:
    metadata:
      {{- include "rbd-csi.podMetadata" . | nindent 6 }}
    spec:
      {{- include "rbd-csi.podSettings" . | nindent 6 }}
      securityContext:
        # Under SELinux, an ordinary container cannot reach a socket on the host.
        seLinuxOptions:
          type: spc_t
{{- end }}

{{- /* Takes the root, a component, the socket's directory, the port, and more arguments. */}}
{{- define "rbd-csi.addonsPods" }}
{{- $root := first . }}
{{- $label := printf "%s-addons" (index . 1) }}
{{- include "rbd-csi.addonsPolicy" (list $root $label (index . 3) list) }}
{{- include "rbd-csi.addonsDaemonSet" (list $root $label (index . 1)) }}
      containers:
        - {{ include "rbd-csi.addonsSidecar" (list $root (index . 3) (last .)) | indent 10 | trim }}
      volumes:
        - name: socket
          hostPath: {path: {{ index . 2 | quote }}, type: DirectoryOrCreate}
{{- end }}

{{- if .Values.features.csiAddons }}
{{- $plugins := printf "%s/plugins" (clean .Values.node.kubeletDir) }}
{{- $staging := printf "--stagingpath=%s/kubernetes.io/csi" $plugins }}
{{- include "rbd-csi.addonsPods" (list . "node" (printf "%s/%s" $plugins .Values.driverName) (add .Values.node.port 2) (list $staging)) }}

{{- $port := add .Values.controller.port 5 }}
{{- if not .Values.controller.hostNetwork }}
{{- $open := untilStep (int .Values.controller.port) (int $port) 1 }}
{{- if .Values.features.changedBlocks }}
{{- $open = concat $open (list (add $port 1) (add $port 2)) }}
{{- end }}
{{- include "rbd-csi.addonsPolicy" (list . "controller" $port $open) }}
{{- else }}
{{- /* Nothing keeps the pods of two Deployments together, so each node that may run a controller gets a pair. */}}
{{- $values := deepCopy .Values }}
{{- $_ := set $values.controller "port" $port }}
{{- $_ := set $values.controller "affinity" (pick $values.controller.affinity "nodeAffinity") }}
{{- $root := dict "Values" $values "Release" .Release "Chart" .Chart }}
{{- $sockets := printf "%s/%s_controller" $plugins .Values.driverName }}
{{- include "rbd-csi.addonsPods" (list $root "controller" $sockets $port (include "rbd-csi.election" . | fromYamlArray)) }}
{{- include "rbd-csi.addonsDaemonSet" (list $root "addons-driver" "controller") }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - {{ include "rbd-csi.controllerDriver" $root | indent 10 | trim }}
          {{- include "rbd-csi.unprivileged" . | nindent 10 }}
            # The kubelet makes the socket's directory for root.
            runAsUser: 0
          volumeMounts:
            - name: socket
              mountPath: /csi
            {{- include "rbd-csi.fileMounts" (list $root "controller") | nindent 12 }}
      volumes:
        - name: socket
          hostPath: {path: {{ quote $sockets }}, type: DirectoryOrCreate}
        {{- include "rbd-csi.fileVolumes" (list $root "controller") | nindent 8 }}
{{- end }}
{{- end }}
