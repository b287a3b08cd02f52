ports {
  http = 4656
}

client {
  enabled           = true
  servers           = ["127.0.0.1"]
  network_interface = "lo"
  # Some virtual machines do not tell their clock rate.
  cpu_total_compute = 2000

  # On a full disk, Nomad would remove the files of a run before they are read.
  gc_disk_usage_threshold  = 100
  gc_inode_usage_threshold = 100

  options = {
    "driver.allowlist" = "docker"
    # Leaves out Consul, Vault, and every env_* fingerprinter: those ask a cloud's metadata service.
    "fingerprint.allowlist" = "arch,cgroup,cpu,host,memory,network,nomad,signal,storage"
  }
}

plugin "docker" {
  config {
    allow_privileged = true

    # The image cannot be pulled again.
    gc {
      image = false
    }
  }
}
