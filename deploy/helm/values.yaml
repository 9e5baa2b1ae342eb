# Start from a file in deploy/recipes. docs/kubernetes.md explains the parts.

image:
  # Built from deploy/Dockerfile.
  repository: baton
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # k3-mini, k3-rank, a Hugging Face name, or a folder under /models.
  name: k3-mini
  # For a Hugging Face name: a commit, tag or branch. Pin a commit if you trust the model's code.
  revision: ""
  # The name that clients ask for, if not `name`.
  servedName: ""
  # What is mounted at /models: existingClaim, or else hostPath, or else a new claim of `size`,
  # or else an empty folder in each pod.
  existingClaim: ""
  hostPath: ""
  size: ""
  storageClass: ""
  # Never ask the hub: /models/huggingface/hub already holds the model, and gateways can mount it.
  offline: false
  # How long a rollout waits for a download before it is marked as failed. The download goes on.
  downloadSeconds: 14400
  # How long a worker may take to load the model before it is restarted.
  loadSeconds: 7200

# Where workers keep compiled kernels: existingClaim, or else hostPath, or else in each pod.
kernelCache:
  existingClaim: ""
  # The kubelet makes the folder.
  hostPath: ""

# Flags for vLLM, in every engine and gateway.
vllmArgs: []

# Any of Baton's own settings but its keys: see docs/configuration.md.
config:
  telemetry:
    log_format: json

secrets:
  # A Secret with api-key, admin-key and cluster-secret, and optionally tenants (JSON) and hf-token.
  # Without one, the chart makes random keys and keeps them across upgrades.
  existingSecret: ""
  huggingFaceToken: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt. Setting it turns TLS on for gRPC.
  existingSecret: ""
  # A name in that certificate. By default, the router's Service.
  serverName: ""

# gateway, router, master, store, prefill and decode all take `env`, `resources`, `nodeSelector`,
# `tolerations`, `affinity`, `priorityClassName` and `podAnnotations`.
gateway:
  replicas: 2
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  # How long a stopping gateway lets its streams finish.
  drainSeconds: 600
  # A ReadWriteMany claim. Setting it records a trace of the traffic there.
  traceClaim: ""
  vllmArgs: []
  resources:
    requests: {cpu: "1", memory: 2Gi}

router:
  replicas: 2
  resources:
    requests: {cpu: "1", memory: 512Mi}

# What the two pools share. Each pool may set any of it again.
workers:
  # Empty runs on CPUs.
  gpuResource: ""
  sharedMemory: 1Gi
  # Each rank's host tier, which is added to its pod's memory request and limit. With 0 there is none.
  hostCacheGiB: 0
  # How long a stopping worker may take to move its streams and park its sessions.
  drainSeconds: 60
  # Extra groups during a rollout. With 0 it needs no spare GPUs, and stops a group first.
  maxSurge: 1

# One replica is one group of tensorParallel x pipelineParallel x dataParallel ranks, spread evenly
# over `nodes` pods. One node makes a Deployment, and more a LeaderWorkerSet.
prefill:
  # With 0, decode workers prefill.
  replicas: 1
  # The most that autoscaling may ask for. `replicas` is the least.
  maxReplicas: 4
  nodes: 1
  tensorParallel: 1
  pipelineParallel: 1
  dataParallel: 1
  # So many of the tensor-parallel ranks divide the rows that each would otherwise hold whole.
  decodeContextParallel: 1
  vllmArgs: []

decode:
  replicas: 1
  maxReplicas: 4
  nodes: 1
  tensorParallel: 1
  pipelineParallel: 1
  dataParallel: 1
  decodeContextParallel: 1
  vllmArgs: []

# Mooncake Store: the pool of snapshots that outlive their workers.
store:
  # Each gives `sizeGiB` of its memory. With 0 there is no pool.
  # With RDMA, it has the workers' `tolerations` unless it has its own.
  replicas: 1
  sizeGiB: 1

master:
  resources:
    requests: {cpu: 250m, memory: 512Mi}

rdma:
  enabled: false
  # What your device plugin calls the adapters, and how many each pod asks for.
  resource: rdma/ib
  count: 1

# For workers and stores. RoCE needs `host` or `attachments`: an adapter has no GID without an address.
network:
  # The node's own network. Their ports are then open to it, and each node takes one worker pod.
  host: false
  # With `host`: the nodes' address ranges, for the master's NetworkPolicy.
  nodeCidrs: []
  # Multus NetworkAttachmentDefinitions, as NAME or NAMESPACE/NAME.
  attachments: []

autoscaling:
  # keda, hpa or none. Both follow the router's baton_wanted_workers.
  mode: none
  # For KEDA.
  prometheusUrl: http://prometheus-operated.monitoring:9090

monitoring:
  # ServiceMonitors and alert rules. With auto, only where the Prometheus Operator is installed.
  prometheus: auto
  # For your Prometheus to select them by, such as `release: kube-prometheus-stack`.
  labels: {}
  interval: 15s
  # Scrape each tenant's token counts, for which Prometheus gets the admin key.
  tenantUsage: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboards: true
  dashboardLabels:
    grafana_dashboard: "1"

networkPolicy:
  enabled: true
  # Who may read metrics.
  metricsFrom:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus
  # Who, besides the gateways, may call the router's gRPC service.
  grpcFrom:
    - podSelector: {}

disruptionBudgets: true
