# Added to each driver definition, for emulated nodes.
Timeouts: {PodStart: 15m, PodStartShort: 10m, PodDelete: 15m, ClaimProvisionShort: 5m, PVDelete: 15m, DataSourceProvision: 15m}
