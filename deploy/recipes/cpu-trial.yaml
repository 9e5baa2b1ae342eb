# k3-mini on CPUs, in about 7 GB: every part of the chart on a laptop's cluster.
# The model is untrained, and answers with random text.
# Build the image with --build-arg MOONCAKE=cpu.
model:
  name: k3-mini
  loadSeconds: 600

gateway:
  replicas: 1
  drainSeconds: 30
  resources:
    requests: {cpu: 250m, memory: 1536Mi}

router:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 128Mi}

workers:
  hostCacheGiB: 0.25
  env:
    OMP_NUM_THREADS: 1
  resources:
    requests: {cpu: 500m, memory: 2Gi}

master:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
