image:
  # Where you pushed the image of deploy/Dockerfile.
  repository: ""
  # By default the chart's own version.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# How many sluice.gpu/low each GPU has. It has one sluice.gpu/high.
jobsPerGpu: 4

# Runs an MPS daemon on each node. Pods then share the node's /dev/shm, and a fault in one can end
# the others on its GPU.
mps: false

# Choose nodes on which no other device plugin offers the GPUs.
nodeSelector:
  sluice.gpu/enabled: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

kubeletDir: /var/lib/kubelet
# On tmpfs, since the driver pins its pages.
runDir: /run/sluice
# Not mounted noexec, since pods load the library from it.
installDir: /var/lib/sluice

metrics:
  port: 9410
  # For the Prometheus operator.
  podMonitor: false
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false

resources:
  requests: {cpu: 20m, memory: 64Mi}
extraEnv: []
