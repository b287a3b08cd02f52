# A patch for Rook's OperatorConfig: one node, and the log rotator.
spec:
  driverSpecDefaults:
    log:
      rotation: {maxFiles: 3, maxLogSize: 10M, periodicity: daily}
    controllerPlugin: {replicas: 1}
