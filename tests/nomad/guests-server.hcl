# On top of agent.hcl, for clients in guests. They reach it as they would reach Kubernetes.
addresses {
  rpc = "0.0.0.0"
}

advertise {
  rpc = "203.0.113.1"
}

server {
  # An emulated client can be late.
  heartbeat_grace = "30s"
}
