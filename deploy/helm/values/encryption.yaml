# A KMS config with each kind of entry. A StorageClass names one in encryptionKMSID.
image:
  repository: registry.example/rbd-csi
config:
  clusters:
    - clusterID: east
      monitors: [192.0.2.1]
credentials:
  east: {secret: ceph-east}
encryption:
  kms:
    # Keys are wrapped with the encryptionPassphrase of ceph-east.
    wrapped:
      encryptionKMSType: metadata
    # The driver logs in with its own service accounts.
    vault:
      encryptionKMSType: vault
      vaultAddress: https://vault.example:8200
      vaultRole: rbd-csi
      vaultPassphrasePath: volumes
      vaultCAFromSecret: vault-ca
    # It logs in with ceph-csi-vault-sa of the claim's namespace.
    tenant-vault:
      encryptionKMSType: vaulttenantsa
      vaultAddress: https://vault.example:8200
  secrets: [vault-ca]
  tenants:
    namespaces: [default]
