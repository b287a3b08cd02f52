# Lets a plugin job read the driver's config and credentials.
namespace "default" {
  variables {
    path "rbd-csi/*" {
      capabilities = ["read"]
    }
  }
}
