# Kimi K3 on four nodes of eight H200, joined by RDMA: each worker is TP16 with expert parallelism
# over two nodes. The weights leave little room, hence the short context. For more, or for H100s,
# set nodes to 4 and tensorParallel to 32. The kernels are those of vLLM's recipe for Hopper.
# It has not been run on such machines.
model:
  name: moonshotai/Kimi-K3
  servedName: kimi-k3
  size: 2Ti

kernelCache:
  hostPath: /var/cache/baton

vllmArgs:
  - --trust-remote-code
  - --enable-expert-parallel
  - --moe-backend=marlin
  - --attention-backend=FLASHMLA
  - --disable-custom-all-reduce
  - --no-enable-flashinfer-autotune
  - --gpu-memory-utilization=0.95
  - --max-model-len=131072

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
  tensorParallel: 16
  vllmArgs:
    - --enforce-eager
    - --max-num-batched-tokens=4096
    - --max-num-seqs=4

decode:
  nodes: 2
  tensorParallel: 16
  vllmArgs:
    - --max-num-batched-tokens=1024
    - --max-num-seqs=16
