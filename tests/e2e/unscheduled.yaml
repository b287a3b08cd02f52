# A patch for a Driver, whose pods then fit no node.
spec:
  nodePlugin:
    affinity: &nowhere
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: nowhere, operator: Exists}]}]
  controllerPlugin:
    affinity: *nowhere
