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
