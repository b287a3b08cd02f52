# For both the server and the client: neither looks for anything outside of its own network.
name                 = "lab"
bind_addr            = "127.0.0.1"
disable_update_check = true

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}

acl {
  enabled = true
}

consul {
  auto_advertise   = false
  client_auto_join = false
  server_auto_join = false
}

vault {
  enabled = false
}
