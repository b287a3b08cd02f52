{{/* Values that can be installed, but do not fit together. Each takes the root, and gives a line for each case. */}}

{{- define "rbd-csi.driverWarnings" -}}
{{- $credentials := include "rbd-csi.credentials" . | fromJson }}
{{- $closed := include "rbd-csi.requestsNeedSecrets" . }}
{{- with .Values }}
{{- if not (or .config.existing.name (include "rbd-csi.clusters" $ | fromJsonArray)) }}
- No cluster is configured. Set ceph.monitors, config.clusters or config.existing.name.
{{- end }}
{{- if not (or $credentials .classSecrets.namespaces .classSecrets.all) }}
- The driver has no way to a Ceph key. Set ceph.userKey, credentials or classSecrets.
{{- end }}
{{- if not .config.existing.name }}
{{- $listed := dict }}
{{- range include "rbd-csi.clusters" $ | fromJsonArray }}{{ $_ := set $listed .clusterID true }}{{ end }}
{{- range $clusterID, $_ := $credentials }}
{{- if and $listed (not (hasKey $listed $clusterID)) }}
- credentials.{{ $clusterID }} is for no cluster of the config, which has {{ keys $listed | sortAlpha | join ", " }}.
{{- end }}
{{- end }}
{{- end }}
{{- if and $credentials $closed }}
- Every class and PV must name its own Secrets: credentials serve only background jobs, listings and rbd-nbd. See credentialsForRequests.
{{- end }}
{{- if and (eq (toString .fencing) "true") (or $closed (not $credentials)) }}
- With fencing, a volume cannot be attached unless its PV names a controller-publish Secret.
{{- end }}
{{- if and .features.snapshots (include "rbd-csi.lacks" (list $ "snapshot.storage.k8s.io/v1")) }}
- The cluster lacks the snapshot CRDs, so there is no VolumeSnapshotClass. Install them and their controller, and upgrade this release.
{{- end }}
{{- if and .snapshotClasses (not .features.snapshots) }}
- Nothing serves snapshotClasses, since features.snapshots is off.
{{- end }}
{{- if and .features.capacity (not .csiDriver.create) }}
- The scheduler uses features.capacity only if the CSIDriver, which this release does not own, has storageCapacity: true.
{{- end }}
{{- if and .readAffinity.enabled (not .readAffinity.crushLocationLabels) }}
- Read affinity needs readAffinity.crushLocationLabels, unless each cluster's entry has its own.
{{- end }}
{{- if and .controller.hostNetwork (le (sub .node.port .controller.port) 7) (le (sub .controller.port .node.port) 2) }}
- On the host's network, controller.port and the seven after it must not meet node.port and the two after it.
{{- end }}
{{- end }}
{{- end }}

{{- define "rbd-csi.classWarnings" -}}
{{- $values := .Values }}
{{- $credentials := include "rbd-csi.credentials" . | fromJson }}
{{- $clusterIDs := list }}
{{- range include "rbd-csi.clusters" . | fromJsonArray }}
{{- $clusterIDs = append $clusterIDs .clusterID }}
{{- end }}
{{- $defaults := list }}
{{- range $name, $class := include "rbd-csi.storageClasses" . | fromJson }}
{{- $parameters := include "rbd-csi.parameters" (.parameters | default dict) | fromYaml }}
{{- $own := get $credentials .clusterID | default dict }}
{{- $secret := get $parameters "csi.storage.k8s.io/provisioner-secret-name" }}
{{- $namespace := get $parameters "csi.storage.k8s.io/provisioner-secret-namespace" }}
{{- if not (or $values.config.existing.name (has .clusterID $clusterIDs)) }}
- Class {{ $name }}: no monitors are configured for its clusterID {{ .clusterID }}.
{{- end }}
{{- if and (not $secret) (or (not $own) (include "rbd-csi.requestsNeedSecrets" $)) }}
- Class {{ $name }}: it names no Secret, and no credentials serve its requests.
{{- end }}
{{- $allowed := get $values.classSecrets.namespaces $namespace }}
{{- if and $secret (not $values.classSecrets.all) (not (contains "${" (print $namespace $secret))) (or (kindIs "string" $allowed) (and $allowed (not (has $secret $allowed)))) }}
- Class {{ $name }}: the provisioner may not read its Secret {{ $namespace }}/{{ $secret }}. List that in classSecrets.
{{- end }}
{{- if eq (get $parameters "mounter") "rbd-nbd" }}
{{- if not (or $own.secret $own.nodeSecret) }}
- Class {{ $name }}: rbd-nbd needs credentials for {{ .clusterID }} on the nodes.
{{- end }}
{{- if dig "limits" "memory" "" $values.node.resources }}
- Class {{ $name }}: the nodes' memory limit would kill its rbd-nbd daemons. Remove that from node.resources.
{{- end }}
{{- end }}
{{- with $parameters.encryptionKMSID }}
{{- if not (or (eq . "default") (hasKey $values.encryption.kms .) $values.encryption.existing.name $values.encryption.entriesConfigMap) }}
- Class {{ $name }}: encryption.kms has no entry {{ . }}.
{{- end }}
{{- end }}
{{- if and $parameters.topologyConstrainedPools (not $values.topology.domainLabels) }}
- Class {{ $name }}: topologyConstrainedPools needs topology.domainLabels.
{{- end }}
{{- if and .allowVolumeExpansion (not $values.features.resizing) }}
- Class {{ $name }}: its volumes cannot grow, since features.resizing is off.
{{- end }}
{{- if and $values.features.capacity (not (or $own.secret $own.controllerSecret)) }}
- Class {{ $name }}: with features.capacity, its pods are scheduled only if the controller has credentials for {{ .clusterID }}.
{{- end }}
{{- if .default }}
{{- $defaults = append $defaults $name }}
{{- end }}
{{- end }}
{{- if gt (len $defaults) 1 }}
- Several classes are the default: {{ join ", " $defaults }}.
{{- end }}
{{- end }}
