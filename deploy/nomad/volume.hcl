type      = "csi"
plugin_id = "rbd"
id        = "example"
name      = "example"

capacity_min = "1GiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

mount_options {
  fs_type = "ext4"
}

parameters {
  clusterID = "east"
  pool      = "rbd"
}
