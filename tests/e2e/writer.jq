# A pod named like the claim $name, which writes to it until told to stop. $mode is the claim's volumeMode.
{
  apiVersion: "v1",
  kind: "Pod",
  metadata: {name: $name},
  spec: {
    restartPolicy: "Never",
    automountServiceAccountToken: false,
    volumes: [{name: "volume", persistentVolumeClaim: {claimName: $name}}],
    containers: [
      {name: "writer", image: "localhost/busybox:lab", imagePullPolicy: "Never"} +
      if $mode == "Block" then
        {command: ["write-and-verify", "/volume"], volumeDevices: [{name: "volume", devicePath: "/volume"}]}
      else
        {command: ["write-and-verify", "/volume/\($name)"], volumeMounts: [{name: "volume", mountPath: "/volume"}]}
      end
    ]
  }
}
