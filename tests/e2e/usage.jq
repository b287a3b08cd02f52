# From a series of the kubelet's summaries: what each of the chart's containers used, at most, in any of its pods.
[
  .[].pods[] | .podRef as $pod | select($pod.namespace == "rbd-csi") | .containers[]?
  | select(.memory.workingSetBytes and .cpu.usageCoreNanoSeconds)
  | {
      name: "\($pod.name | split("-")[2])/\(.name)",
      pod: $pod.uid,
      bytes: .memory.workingSetBytes,
      cpu: .cpu.usageCoreNanoSeconds,
      time: (.cpu.time | fromdate)
    }
]
| group_by(.name)[]
| (group_by(.pod) | map(select(last.time - first.time >= 60) | (last.cpu - first.cpu) / (last.time - first.time) / 1e6) | max) as $millicores
| "\(.[0].name): \(map(.bytes) | max / 1048576 | ceil) MiB at peak, \($millicores | ceil) millicores on average"
