groups:
  - name: rbd-csi
    rules:
      - alert: RbdCsiDown
        expr: up{job=~".*rbd-csi.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The driver at {{ $labels.instance }} does not answer."
          description: Its node cannot mount or unmount, and its rbd-nbd volumes may be without a daemon.

      - alert: RbdCsiConfigUnusable
        expr: rbd_csi_config_state{state!="ok"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The config of {{ $labels.instance }} is {{ $labels.state }}."
          description: The driver's log names the file and what is wrong with it.

      - alert: RbdCsiClusterUnreachable
        expr: rbd_csi_cluster_reachable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the cluster {{ $labels.cluster_id }}."
          description: Check the monitors in the config, the network and the credentials.

      - alert: RbdCsiOperationStuck
        expr: rbd_csi_oldest_operation_age_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "An operation on {{ $labels.instance }} has run for over ten minutes."
          description: The driver's log names its volume and the step that it is in.

      # Aborted only asks for a retry. The window is wide because the sidecars back off to one try in five minutes.
      - alert: RbdCsiCallsFailing
        expr: |
          sum without (code) (rate(rbd_csi_calls_total{code!~"OK|Aborted"}[15m]))
            / sum without (code) (rate(rbd_csi_calls_total[15m])) > 0.5
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Most {{ $labels.method }} calls to {{ $labels.instance }} fail."
          description: The reason is in the driver's log, and in the events of the claim or pod.

      # A scan for changed blocks takes as long as its volume is large.
      - alert: RbdCsiCallsSlow
        expr: histogram_quantile(0.9, rate(rbd_csi_call_duration_seconds_bucket{method!~"GetMetadata.*"}[15m])) > 20
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the {{ $labels.method }} calls to {{ $labels.instance }} take over 20 s."
          description: Look for slow requests in Ceph's health.

      # Every controller replica reports the same backlog.
      - alert: RbdCsiPurgeStalled
        expr: |
          max by (job, cluster_id, pool) (rbd_csi_purge_backlog)
            >= (max by (job, cluster_id, pool) (rbd_csi_purge_backlog offset 30m) > 0)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Deleted volumes in {{ $labels.cluster_id }}/{{ $labels.pool }} are not being purged."
          description: Their space stays in use. The controller's log says why.

      - alert: RbdCsiFlattenStalled
        expr: |
          max by (job, cluster_id, pool) (rbd_csi_flatten_backlog)
            >= (max by (job, cluster_id, pool) (rbd_csi_flatten_backlog offset 30m) > 0)
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: "Clones in {{ $labels.cluster_id }}/{{ $labels.pool }} are not being flattened."
          description: At the hard limits, new clones and snapshots wait. The controller's log says why.

      # A restart takes up to a minute. After five, the kernel fails the I/O of an rbd-nbd volume.
      - alert: RbdCsiVolumeNotServed
        expr: rbd_csi_volume_served == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            The image {{ $labels.image }}{{ with $labels.claim }} of the claim {{ $labels.claim_namespace }}/{{ . }}{{ end }}
            on {{ $labels.instance }} has no daemon.
          description: Its I/O hangs or fails. The node's log says why it was not reattached.

      - alert: RbdCsiVolumeFenced
        expr: rbd_csi_volume_fenced == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} has been fenced off the image
            {{ $labels.image }}{{ with $labels.claim }} of the claim {{ $labels.claim_namespace }}/{{ . }}{{ end }}.
          description: Its I/O fails on that node. End the pods that use it there.

      - alert: RbdCsiVolumeUnhealthy
        expr: rbd_csi_volume_healthy == 0 unless rbd_csi_volume_fenced == 1 unless rbd_csi_volume_served == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The image {{ $labels.image }}{{ with $labels.claim }} of the claim {{ $labels.claim_namespace }}/{{ . }}{{ end }}
            is unhealthy on {{ $labels.instance }}.
          description: A read fails or hangs, or its filesystem has errors or has not grown. The node's log says which.
