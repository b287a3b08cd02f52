apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Only the lab's own network reaches the guest.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
resolvConf: ""
makeIPTablesUtilChains: false
# An image that is collected cannot be had again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 50Mi}
localStorageCapacityIsolation: false
runtimeRequestTimeout: 10m
