{{/* What the controller's and the node's pods share. Unless it says otherwise, each takes the root and a component. */}}

{{/* Between those two it may take another name for the pods' label. */}}
{{- define "rbd-csi.podMetadata" -}}
{{- $root := first . }}
{{- $own := get $root.Values (last .) -}}
labels:
  {{- merge (include "rbd-csi.componentLabels" (slice . 0 2) | fromYaml) $own.podLabels $root.Values.commonLabels | toYaml | nindent 2 }}
annotations:
  kubectl.kubernetes.io/default-container: {{ hasSuffix "-addons" (index . 1) | ternary "csi-addons" "driver" }}
  {{- with $root.Values.cephConf }}
  # Open connections do not read ceph.conf again.
  checksum/ceph-conf: {{ sha256sum . | quote }}
  {{- end }}
  {{- with $own.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "rbd-csi.podSettings" -}}
{{- $root := first . }}
{{- $own := get $root.Values (last .) -}}
serviceAccountName: {{ include "rbd-csi.name" $root }}-{{ last . }}
enableServiceLinks: false
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $own $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root, the kinds of probe, and their httpGet. */}}
{{- define "rbd-csi.probes" -}}
{{- $root := first . }}
{{- $request := last . }}
{{- $probes := dict }}
{{- range index . 1 }}
{{- $_ := set $probes (printf "%sProbe" .) (merge (dict "httpGet" $request) (get $root.Values.probes .)) }}
{{- end }}
{{- toYaml $probes }}
{{- end }}

{{/* Takes the root. A pod's securityContext. */}}
{{- define "rbd-csi.ordinaryUser" -}}
runAsNonRoot: true
{{- with .Values.controller.runAsUser }}
runAsUser: {{ int64 . }}
runAsGroup: {{ int64 . }}
fsGroup: {{ int64 . }}
{{- end }}
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* Takes nothing. */}}
{{- define "rbd-csi.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* The driver's container, up to the end of the arguments that both components have. */}}
{{- define "rbd-csi.driver" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $own := get $values (last .) -}}
name: driver
image: {{ include "rbd-csi.image" $root | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
ports:
  - name: metrics
    containerPort: {{ $own.port }}
{{ include "rbd-csi.probes" (list $root (list "startup" "liveness" "readiness") (dict "path" "/healthz" "port" "metrics")) }}
resources:
  {{- toYaml $own.resources | nindent 2 }}
args:
  - --{{ last . }}server
  - --endpoint=unix:///csi/csi.sock
  - --drivername={{ $values.driverName }}
  - {{ printf "--instanceid=%s" $values.instanceID | quote }}
  - --metrics-address=:{{ $own.port }}
  - --v={{ $values.log.level }}
  - --log-format={{ $values.log.format }}
  - --announce-volume-health
  {{- if include "rbd-csi.credentialSources" . }}
  - --credentials=/etc/rbd-csi/credentials
  {{- if include "rbd-csi.requestsNeedSecrets" $root }}
  - --credentials-for-requests=false
  {{- end }}
  {{- end }}
  {{- /* With it, every attachment needs Ceph, and most PVs name no Secret for that. */}}
  {{- $canFence := and (include "rbd-csi.credentials" $root | fromJson) (not (include "rbd-csi.requestsNeedSecrets" $root)) }}
  {{- if ternary $canFence $values.fencing (eq (toString $values.fencing) "auto") }}
  - --enable-fencing=true
  {{- end }}
  {{- if $values.features.csiAddons }}
  - --csi-addons-endpoint=unix:///csi/csi-addons.sock
  {{- end }}
{{- end }}

{{/* Takes the root. The controller's driver container, up to its securityContext. */}}
{{- define "rbd-csi.controllerDriver" -}}
{{ include "rbd-csi.driver" (list . "controller") }}
  {{- with .Values.clusterName }}
  - {{ printf "--clustername=%s" . | quote }}
  {{- end }}
  {{- with .Values.retention }}
  - --retention={{ . }}
  {{- end }}
  {{- range .Values.controller.extraArgs }}
  - {{ quote . }}
  {{- end }}
{{- with include "rbd-csi.driverEnv" (list . "controller") }}
env:
  {{- trim . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Empty if there is none. */}}
{{- define "rbd-csi.driverEnv" -}}
{{- $values := (first .).Values }}
{{- with $values.encryption.entriesConfigMap }}
- name: KMS_CONFIGMAP_NAME
  value: {{ quote . }}
{{- end }}
{{- with (get $values (last .)).extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes the root. */}}
{{- define "rbd-csi.election" -}}
{{- with .Values.controller.leaderElection -}}
- --leader-election-lease-duration={{ .leaseDuration }}
- --leader-election-renew-deadline={{ .renewDeadline }}
- --leader-election-retry-period={{ .retryPeriod }}
{{- end }}
{{- end }}

{{/* A sidecar's container, up to the end of the arguments that all have. Takes the root and its name. */}}
{{- define "rbd-csi.sidecar" -}}
{{- $values := (first .).Values }}
{{- $own := get $values.sidecars (last .) -}}
name: {{ last . | kebabcase }}
image: {{ printf "%s/%s" $values.sidecars.registry $own.image | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources:
  {{- toYaml $own.resources | nindent 2 }}
args:
  - --csi-address=/csi/csi.sock
  - --v={{ $values.log.level }}
{{- end }}

{{/* The csi-addons sidecar, up to the end of its securityContext. Takes the root, its port, and more arguments. */}}
{{- define "rbd-csi.addonsSidecar" -}}
{{- $values := (first .).Values }}
{{- $own := $values.sidecars.csiAddons }}
{{- $port := index . 1 -}}
name: csi-addons
image: {{ quote $own.image }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources:
  {{- toYaml $own.resources | nindent 2 }}
args:
  - --csi-addons-address=/csi/csi-addons.sock
  - --controller-port={{ $port }}
  - --node-id=$(NODE_NAME)
  - --pod=$(POD_NAME)
  - --namespace=$(POD_NAMESPACE)
  - --pod-uid=$(POD_UID)
  {{- /* It refuses --v=0. */}}
  {{- with $values.log.level }}
  - --v={{ . }}
  {{- end }}
  {{- range concat (last .) $own.extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  {{- range $name, $path := dict "NODE_NAME" "spec.nodeName" "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "POD_UID" "metadata.uid" }}
  - name: {{ $name }}
    valueFrom:
      fieldRef:
        fieldPath: {{ $path }}
  {{- end }}
ports:
  - name: csi-addons
    containerPort: {{ $port }}
volumeMounts:
  - name: socket
    mountPath: /csi
{{ include "rbd-csi.unprivileged" . }}
{{- end }}
