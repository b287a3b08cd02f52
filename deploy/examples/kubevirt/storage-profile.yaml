# Tells KubeVirt's CDI how to use the StorageClass of the same name. CDI makes an empty one for each class.
apiVersion: cdi.kubevirt.io/v1beta1
kind: StorageProfile
metadata:
  name: rbd
spec:
  cloneStrategy: csi-clone
  dataImportCronSourceFormat: snapshot
  # The first is the default, and lets a virtual machine migrate.
  claimPropertySets:
    - {accessModes: [ReadWriteMany], volumeMode: Block}
    - {accessModes: [ReadWriteOnce], volumeMode: Block}
    - {accessModes: [ReadWriteOnce], volumeMode: Filesystem}
