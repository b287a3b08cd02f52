{{- $controller := list . "controller" }}
{{- $own := .Values.controller }}
{{- $features := .Values.features }}
{{- /* Without topology keys on the nodes, the provisioner's Topology fails every WaitForFirstConsumer claim. */}}
{{- $topology := printf "--feature-gates=Topology=%t" (not (empty .Values.topology.domainLabels)) }}
{{- $election := list
  (printf "--leader-election-lease-duration=%s" $own.leaderElection.leaseDuration)
  (printf "--leader-election-renew-deadline=%s" $own.leaderElection.renewDeadline)
  (printf "--leader-election-retry-period=%s" $own.leaderElection.retryPeriod)
}}
{{- $sidecars := list
  (dict "name" "provisioner" "on" true "args" (list "--default-fstype=ext4" "--extra-create-metadata" $topology))
  (dict "name" "attacher" "on" true "args" (list "--default-fstype=ext4"))
  (dict "name" "resizer" "on" $features.resizing "args" (list "--handle-volume-inuse-error=false"))
  (dict "name" "snapshotter" "on" $features.snapshots "args"
    (list "--extra-create-metadata" (printf "--feature-gates=CSIVolumeGroupSnapshot=%t" $features.groupSnapshots)))
}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rbd-csi.metadata" $controller | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  # A surge would find no node whose ports are free, on the host's network.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "rbd-csi.componentLabels" $controller | nindent 6 }}
  template:
    metadata:
      {{- include "rbd-csi.podMetadata" $controller | nindent 6 }}
    spec:
      {{- include "rbd-csi.podSettings" $controller | nindent 6 }}
      {{- if $own.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "rbd-csi.componentLabels" $controller | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        {{- with $own.runAsUser }}
        runAsUser: {{ int64 . }}
        runAsGroup: {{ int64 . }}
        fsGroup: {{ int64 . }}
        {{- end }}
        seccompProfile:
          type: RuntimeDefault
      containers:
        - {{ include "rbd-csi.driver" $controller | indent 10 | trim }}
            {{- with .Values.clusterName }}
            - {{ printf "--clustername=%s" . | quote }}
            {{- end }}
            {{- if ternary .Values.credentials .Values.fencing (eq (toString .Values.fencing) "auto") }}
            - --enable-fencing=true
            {{- end }}
            {{- range $own.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.encryption.entriesConfigMap }}
          env:
            - name: KMS_CONFIGMAP_NAME
              value: {{ quote . }}
          {{- end }}
          {{- include "rbd-csi.unprivileged" . | nindent 10 }}
          volumeMounts:
            - name: socket
              mountPath: /csi
            {{- include "rbd-csi.fileMounts" $controller | nindent 12 }}
        {{- range $index, $sidecar := $sidecars }}
        {{- if .on }}
        {{- $port := add $own.port 1 $index }}
        - {{ include "rbd-csi.sidecar" (list $ .name) | indent 10 | trim }}
            - --timeout={{ $.Values.sidecars.timeout }}
            - --http-endpoint=:{{ $port }}
            - --leader-election
            {{- toYaml $election | nindent 12 }}
            {{- range concat .args (get $.Values.sidecars .name).extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - name: {{ .name }}
              containerPort: {{ $port }}
          {{- include "rbd-csi.probes" (list $ (list "startup" "liveness") (dict "path" "/healthz/leader-election" "port" .name)) | nindent 10 }}
          {{- include "rbd-csi.unprivileged" . | nindent 10 }}
          volumeMounts:
            - name: socket
              mountPath: /csi
        {{- end }}
        {{- end }}
        {{- if $features.csiAddons }}
        - {{ include "rbd-csi.addonsSidecar" (list . (add $own.port 1 (len $sidecars)) $election) | indent 10 | trim }}
        {{- end }}
      volumes:
        - name: socket
          emptyDir:
            medium: Memory
        {{- include "rbd-csi.fileVolumes" $controller | nindent 8 }}
