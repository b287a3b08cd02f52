{{- $node := list . "node" }}
{{- $own := .Values.node }}
{{- $kubelet := clean $own.kubeletDir }}
{{- $socketDir := printf "%s/plugins/%s" $kubelet .Values.driverName }}
{{- $registrarPort := add1 $own.port }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rbd-csi.metadata" $node | nindent 2 }}
spec:
  updateStrategy:
    {{- toYaml $own.updateStrategy | nindent 4 }}
  selector:
    matchLabels:
      {{- include "rbd-csi.componentLabels" $node | nindent 6 }}
  template:
    metadata:
      {{- include "rbd-csi.podMetadata" $node | nindent 6 }}
    spec:
      {{- include "rbd-csi.podSettings" $node | nindent 6 }}
      automountServiceAccountToken: {{ not (empty (include "rbd-csi.nodeNeedsToken" .)) }}
      # krbd's sockets belong to the network in which an image was mapped, and must outlive this pod.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # The kernel knows rbd-nbd daemons by the host's process IDs.
      hostPID: true
      containers:
        - {{ include "rbd-csi.driver" $node | indent 10 | trim }}
            - --nodeid=$(NODE_NAME)
            {{- /* The provisioner tracks capacity only for nodes that have a topology. */}}
            {{- with .Values.topology.domainLabels | default (.Values.features.capacity | ternary (list "kubernetes.io/os") list) }}
            - --domainlabels={{ join "," . }}
            {{- end }}
            {{- if .Values.readAffinity.enabled }}
            - --enable-read-affinity=true
            {{- end }}
            {{- with .Values.readAffinity.crushLocationLabels }}
            - --crush-location-labels={{ join "," . }}
            {{- end }}
            {{- range $own.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- with include "rbd-csi.driverEnv" $node }}
            {{- trim . | nindent 12 }}
            {{- end }}
          securityContext:
            privileged: true
          volumeMounts:
            - name: socket
              mountPath: /csi
            - name: plugins
              mountPath: {{ $kubelet }}/plugins
              mountPropagation: Bidirectional
            - name: pods
              mountPath: {{ $kubelet }}/pods
              mountPropagation: Bidirectional
            - name: dev
              mountPath: /dev
            - name: sys
              mountPath: /sys
            # By itself, or a runtime may put the container's own cgroup there.
            - name: cgroup
              mountPath: /sys/fs/cgroup
            - name: modules
              mountPath: /lib/modules
              readOnly: true
            - name: ceph-logs
              mountPath: /var/log/ceph
            - name: cryptsetup-locks
              mountPath: /run/cryptsetup
            {{- include "rbd-csi.fileMounts" $node | nindent 12 }}
        - {{ include "rbd-csi.sidecar" (list . "registrar") | indent 10 | trim }}
            - --kubelet-registration-path={{ $socketDir }}/csi.sock
            - --timeout=30s
            - --http-endpoint=127.0.0.1:{{ $registrarPort }}
            {{- range .Values.sidecars.registrar.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- include "rbd-csi.probes" (list . (list "startup" "liveness") (dict "host" "127.0.0.1" "path" "/healthz" "port" $registrarPort)) | nindent 10 }}
          {{- include "rbd-csi.unprivileged" . | nindent 10 }}
            # Under SELinux, an ordinary container cannot reach the socket of a privileged one.
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - name: socket
              mountPath: /csi
            - name: registration
              mountPath: /registration
      volumes:
        - name: socket
          hostPath: {path: {{ quote $socketDir }}, type: DirectoryOrCreate}
        - name: registration
          hostPath: {path: "{{ $kubelet }}/plugins_registry", type: Directory}
        - name: plugins
          hostPath: {path: "{{ $kubelet }}/plugins", type: Directory}
        - name: pods
          hostPath: {path: "{{ $kubelet }}/pods", type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: sys
          hostPath: {path: /sys, type: Directory}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: modules
          hostPath: {path: /lib/modules}
        - name: ceph-logs
          hostPath: {path: /var/log/ceph, type: DirectoryOrCreate}
        - name: cryptsetup-locks
          emptyDir:
            medium: Memory
        {{- include "rbd-csi.fileVolumes" $node | nindent 8 }}
