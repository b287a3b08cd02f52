{{/* What the controller's and the node's pods share. Unless it says otherwise, each takes the root and a component. */}}

{{- define "rbd-csi.podMetadata" -}}
{{- $root := first . }}
{{- $own := get $root.Values (last .) -}}
labels:
  {{- merge (include "rbd-csi.componentLabels" . | fromYaml) $own.podLabels | toYaml | nindent 2 }}
annotations:
  kubectl.kubernetes.io/default-container: driver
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
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default $root.Chart.AppVersion) | quote }}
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
  {{- if include "rbd-csi.credentialSources" . }}
  - --credentials=/etc/rbd-csi/credentials
  {{- end }}
{{- end }}

{{/* A sidecar's container, up to the end of the arguments that all have. Takes the root and its name. */}}
{{- define "rbd-csi.sidecar" -}}
{{- $values := (first .).Values }}
{{- $own := get $values.sidecars (last .) -}}
name: {{ last . }}
image: {{ printf "%s/%s" $values.sidecars.registry $own.image | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources:
  {{- toYaml $own.resources | nindent 2 }}
args:
  - --csi-address=/csi/csi.sock
  - --v={{ $values.log.level }}
{{- end }}
