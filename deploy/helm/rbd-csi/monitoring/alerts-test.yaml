# For `promtool test rules`. Each case lists all alerts that fire.
rule_files: [alerts.yaml]
tests:
  - name: a driver is down, and not another job or a short restart
    interval: 1m
    input_series:
      - {series: 'up{job="rbd-csi", instance="a"}', values: 0x20}
      - {series: 'up{job="rbd-csi", instance="b"}', values: 1 1 1 0 0 0 1x14}
      - {series: 'up{job="other", instance="c"}', values: 0x20}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, pool) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="RbdCsiDown", instance="a"}', value: 1}

  - name: a config stays missing
    interval: 1m
    input_series:
      - {series: 'rbd_csi_config_state{instance="a", state="missing"}', values: 1x20}
      - {series: 'rbd_csi_config_state{instance="b", state="missing"}', values: 0x20}
      - {series: 'rbd_csi_config_state{instance="b", state="ok"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="RbdCsiConfigUnusable", instance="a"}', value: 1}

  - name: a cluster is unreachable, and comes back
    interval: 1m
    input_series:
      - {series: 'rbd_csi_cluster_reachable{instance="a", cluster_id="east"}', values: 0x10 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="RbdCsiClusterUnreachable", instance="a"}', value: 1}
      - expr: *firing
        eval_time: 12m
        exp_samples: []

  - name: an operation does not end
    interval: 1m
    input_series:
      - {series: 'rbd_csi_oldest_operation_age_seconds{instance="a"}', values: 0+60x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="RbdCsiOperationStuck", instance="a"}', value: 1}

  - name: calls keep failing, and not only once, now and then, or with Aborted
    interval: 1m
    input_series:
      - {series: 'rbd_csi_calls_total{instance="a", method="CreateVolume", code="Unavailable"}', values: 0+0.2x60}
      - {series: 'rbd_csi_calls_total{instance="b", method="CreateVolume", code="Internal"}', values: 0x4 1x55}
      - {series: 'rbd_csi_calls_total{instance="c", method="CreateVolume", code="Internal"}', values: 0+1x60}
      - {series: 'rbd_csi_calls_total{instance="c", method="CreateVolume", code="OK"}', values: 0+9x60}
      - {series: 'rbd_csi_calls_total{instance="d", method="CreateVolume", code="Aborted"}', values: 0+9x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="RbdCsiCallsFailing", instance="a"}', value: 1}

  - name: calls are slow, other than scans
    interval: 1m
    input_series:
      - {series: 'rbd_csi_call_duration_seconds_bucket{instance="a", method="CreateVolume", le="10"}', values: 0+0x60}
      - {series: 'rbd_csi_call_duration_seconds_bucket{instance="a", method="CreateVolume", le="60"}', values: 0+1x60}
      - {series: 'rbd_csi_call_duration_seconds_bucket{instance="a", method="CreateVolume", le="+Inf"}', values: 0+1x60}
      - {series: 'rbd_csi_call_duration_seconds_bucket{instance="b", method="CreateVolume", le="10"}', values: 0+1x60}
      - {series: 'rbd_csi_call_duration_seconds_bucket{instance="b", method="CreateVolume", le="60"}', values: 0+1x60}
      - {series: 'rbd_csi_call_duration_seconds_bucket{instance="b", method="CreateVolume", le="+Inf"}', values: 0+1x60}
      - {series: 'rbd_csi_call_duration_seconds_bucket{instance="c", method="GetMetadataDelta", le="10"}', values: 0+0x60}
      - {series: 'rbd_csi_call_duration_seconds_bucket{instance="c", method="GetMetadataDelta", le="60"}', values: 0+1x60}
      - {series: 'rbd_csi_call_duration_seconds_bucket{instance="c", method="GetMetadataDelta", le="+Inf"}', values: 0+1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="RbdCsiCallsSlow", instance="a"}', value: 1}

  - name: a purge backlog stands still, which two replicas report once
    interval: 1m
    input_series:
      - {series: 'rbd_csi_purge_backlog{instance="a", pool="stuck"}', values: 3x240}
      - {series: 'rbd_csi_purge_backlog{instance="b", pool="stuck"}', values: 3x240}
      - {series: 'rbd_csi_purge_backlog{instance="a", pool="draining"}', values: 300-1x240}
      - {series: 'rbd_csi_purge_backlog{instance="a", pool="empty"}', values: 0x240}
    promql_expr_test:
      - expr: *firing
        eval_time: 80m
        exp_samples: []
      - expr: *firing
        eval_time: 100m
        exp_samples:
          - {labels: '{alertname="RbdCsiPurgeStalled", pool="stuck"}', value: 1}

  - name: a flatten backlog stands still, which two replicas report once
    interval: 1m
    input_series:
      - {series: 'rbd_csi_flatten_backlog{instance="a", pool="stuck"}', values: 3x240}
      - {series: 'rbd_csi_flatten_backlog{instance="b", pool="stuck"}', values: 3x240}
      - {series: 'rbd_csi_flatten_backlog{instance="a", pool="draining"}', values: 300-1x240}
      - {series: 'rbd_csi_flatten_backlog{instance="a", pool="empty"}', values: 0x240}
    promql_expr_test:
      - expr: *firing
        eval_time: 200m
        exp_samples: []
      - expr: *firing
        eval_time: 220m
        exp_samples:
          - {labels: '{alertname="RbdCsiFlattenStalled", pool="stuck"}', value: 1}

  - name: a daemon stays dead, and not only for a restart
    interval: 1m
    input_series:
      - {series: 'rbd_csi_volume_served{instance="a", claim="v", image="csi-vol-1"}', values: 0x10}
      - {series: 'rbd_csi_volume_served{instance="b", claim="w", image="csi-vol-2"}', values: 1 1 0 0 1x6}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="RbdCsiVolumeNotServed", instance="a"}', value: 1}

  - name: a volume is fenced or stays unhealthy, and gets one alert
    interval: 1m
    input_series:
      - {series: 'rbd_csi_volume_healthy{instance="fenced"}', values: 0x10}
      - {series: 'rbd_csi_volume_fenced{instance="fenced"}', values: 1x10}
      - {series: 'rbd_csi_volume_healthy{instance="damaged"}', values: 0x10}
      - {series: 'rbd_csi_volume_fenced{instance="damaged"}', values: 0x10}
      - {series: 'rbd_csi_volume_healthy{instance="slow"}', values: 1 1 0 0 1x6}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="RbdCsiVolumeFenced", instance="fenced"}', value: 1}
          - {labels: '{alertname="RbdCsiVolumeUnhealthy", instance="damaged"}', value: 1}
