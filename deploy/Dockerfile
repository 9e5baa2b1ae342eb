# From the repository's root:
#   docker build -f deploy/Dockerfile -t baton:0.1.0 .
# For machines without a GPU, add --build-arg MOONCAKE=cpu.
FROM vllm/vllm-openai:v0.35.0

# Mooncake's wheel leaves these to the system. cuda-driver-dev has the stub that stands in for the
# driver in pods without a GPU.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 libnuma1 curl \
        "cuda-driver-dev-$(echo "$CUDA_VERSION" | cut -d. -f1,2 | tr . -)" \
    && rm -rf /var/lib/apt/lists/*

ARG MOONCAKE=cuda
# Every build of Mooncake unpacks into one folder, so the image's own must go first. There are no
# constraints: the image's torch and kernels must stay as they were built.
RUN --mount=type=bind,target=/src,rw \
    uv pip uninstall --system mooncake-transfer-engine mooncake-transfer-engine-cuda13 \
    && uv pip install --system --no-cache --compile-bytecode "/src[${MOONCAKE},kubernetes,ray]"

# A build has no driver, as the pool's pods have none.
RUN python3 -c 'from kv_transfer.mooncake.native import import_mooncake; import_mooncake("store")'

ENV VLLM_NO_USAGE_STATS=1
EXPOSE 8000 8001
ENTRYPOINT ["baton"]
CMD ["--help"]
