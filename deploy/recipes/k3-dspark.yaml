# k3.yaml with DSpark speculative decoding. It has not been run on such machines.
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
  # In both pools: the draft model's cache is filled by prefill, and moves with the rest.
  - '--speculative-config={"method": "dspark", "model": "Inferact/Kimi-K3-DSpark", "num_speculative_tokens": 7}'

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
  vllmArgs:
    - --enforce-eager
    - --max-num-batched-tokens=16384

decode:
  nodes: 2
  dataParallel: 16
  vllmArgs:
    # Over multi-node NVLink, use flashinfer_nvlink_one_sided and --moe-backend=deep_gemm_mega_moe.
    - --all2all-backend=deepep_v2
    # All sixteen ranks step together, so one rank's local prefill delays every stream.
    - --max-num-batched-tokens=512
    - --max-num-seqs=32
