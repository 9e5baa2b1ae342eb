# Kimi K3 on four nodes of eight B200, joined by RDMA. The weights need two nodes, so each worker is
# two pipeline stages of TP8, one on each. It has not been run on such machines.
model:
  name: moonshotai/Kimi-K3
  servedName: kimi-k3
  size: 2Ti

kernelCache:
  hostPath: /var/cache/baton

vllmArgs:
  - --trust-remote-code
  - --load-format=fastsafetensors
  - --enable-expert-parallel
  - --no-enable-flashinfer-autotune
  - --gpu-memory-utilization=0.92

rdma:
  enabled: true

store:
  replicas: 2
  sizeGiB: 256

gateway:
  replicas: 4
  resources:
    requests: {cpu: "2", memory: 4Gi}

workers:
  gpuResource: nvidia.com/gpu
  sharedMemory: 64Gi
  hostCacheGiB: 64
  drainSeconds: 120
  maxSurge: 0
  resources:
    requests: {cpu: "32", memory: 256Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

prefill:
  nodes: 2
  tensorParallel: 8
  pipelineParallel: 2
  vllmArgs:
    - --enforce-eager
    - --max-num-batched-tokens=16384

decode:
  nodes: 2
  tensorParallel: 8
  pipelineParallel: 2
  vllmArgs:
    - --max-num-seqs=128
