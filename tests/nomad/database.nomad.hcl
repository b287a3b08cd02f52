job "database" {
  group "database" {
    volume "data" {
      type            = "csi"
      source          = "example"
      access_mode     = "single-node-writer"
      attachment_mode = "file-system"
    }

    task "sqlite" {
      driver = "docker"

      config {
        image        = "localhost/busybox:lab"
        network_mode = "none"
        entrypoint   = ["commit-and-record", "/volume/database", "/job/ledger"]
        # The ledger is in the node's folder on the lab's machine, so it is kept whatever befalls the node.
        volumes = ["/run/job:/job"]
      }

      volume_mount {
        volume      = "data"
        destination = "/volume"
      }
    }
  }
}
