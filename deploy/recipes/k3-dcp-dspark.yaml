# k3-dcp.yaml with DSpark speculative decoding. It has not been run on such machines.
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
  - --kv-cache-dtype=fp8
  # K3's fp8 cache needs it.
  - '--attention-config={"use_prefill_query_quantization": true}'
  # In both pools: the draft's sliding window is filled by prefill, and moves with the rest.
  - '--speculative-config={"method": "dspark", "model": "RedHatAI/Kimi-K3-speculator.dspark", "num_speculative_tokens": 7}'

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
  tensorParallel: 8
  decodeContextParallel: 8
  vllmArgs:
    - --enforce-eager
    - --max-num-batched-tokens=16384

decode:
  tensorParallel: 8
  decodeContextParallel: 8
  vllmArgs:
    # Each holds eight states: 449 MB on every rank.
    - --max-num-seqs=32
