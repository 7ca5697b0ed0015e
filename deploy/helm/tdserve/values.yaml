# The number of servers, and so of GPUs. Changing it reassigns names; see docs/many-servers.md.
servers: 2

image:
  # Where you pushed the image that deploy/Dockerfile builds.
  repository: tdserve
  tag: cuda
  pullPolicy: IfNotPresent
  pullSecrets: []

gpu:
  # Off, the servers run on the CPU, and the cpu image will do.
  enabled: true
  resource: nvidia.com/gpu

# At least one of auth.tokensSecret, tls.verifyClients and insecure is needed.
auth:
  # A Secret whose key "tokens" is a token file.
  tokensSecret: ""
tls:
  # A Secret with tls.crt and tls.key, for *.SERVICE.NAMESPACE.svc.
  secret: ""
  # Demand client certificates that the same Secret's ca.crt has signed.
  verifyClients: false
insecure: false

checkpoints:
  enabled: true
  interval: 5m
  # Allow twice the GPU's memory: the old checkpoint stays until the new one is whole.
  size: 200Gi
  storageClass: ""
  # How long a stopping server has for its last checkpoint, and a starting one to restore it.
  saveSeconds: 600
  restoreSeconds: 600

# No server has a replica, so its names are unreachable from its eviction until it has restored them.
disruptionBudget:
  enabled: true
  # How many servers node drains may stop at once: a number, or a percentage such as 25%.
  # With 0, a drain waits until you delete the pod yourself. Choose that if checkpoints are off.
  maxUnavailable: 1

monitoring:
  # These two need the Prometheus Operator. The first has it scrape this release's servers.
  podMonitor: false
  # The alerts and the dashboard cover all releases, so switch them on in only one.
  alerts: false
  # For the PodMonitor and the PrometheusRule: what your Prometheus selects them by.
  labels: {}
  # A ConfigMap, with the labels by which Grafana's sidecar finds it.
  dashboard: false
  dashboardLabels: { grafana_dashboard: "1" }

# More of the server's flags, without their dashes, such as {max-bytes: 60GiB, durability: sync}.
flags: {}

# The default budgets for host memory follow the memory limit.
resources:
  requests: { cpu: "2", memory: 16Gi }
  limits: { memory: 16Gi }

podAnnotations: {}
runtimeClassName: ""
nodeSelector: {}
affinity: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
