"""What a worker says about itself."""

import os
import secrets
from typing import Any

import torch

from cluster_api.config import Config
from cluster_api.proto.worker_pb2 import Hello, Load
from engine_host.vllm_adapter.engine import VllmEngine


def describe(config: Config, engine: VllmEngine, role: str, metrics_url: str) -> Hello:
    vllm_config, handshake = engine.vllm_config, engine.scheduler.connector.handshake
    worker_id = f"{config.worker.name or role}-{secrets.token_hex(4)}"
    return Hello(
        worker_id=worker_id,
        role=role,
        pid=os.getpid(),
        traits=handshake.traits,
        max_tokens=vllm_config.model_config.max_model_len,
        vocab_size=vllm_config.model_config.get_vocab_size(),
        block_size=engine.scheduler.block_size,
        tensor_parallel_size=vllm_config.parallel_config.tensor_parallel_size,
        row_bytes_per_token=handshake.layout.row_bytes(),
        state_bytes=handshake.layout.state_bytes(),
        max_running=vllm_config.scheduler_config.max_num_seqs,
        max_step_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
        metrics_url=metrics_url,
        failure_domain=engine.group.name if engine.group else worker_id,
        max_prefill_share=config.decode.prefill_share,
        devices=filter(None, engine.core.collective_rpc(_device_uuid)),
    )


def measure_load(engine: VllmEngine) -> Load:
    scheduler = engine.scheduler
    tables, block_bytes = scheduler.tables, _block_bytes(scheduler.kv_cache_config)
    num_running, num_waiting = scheduler.get_request_counts()
    pending = 0
    for request_id, turn in scheduler.turns.items():
        request = scheduler.requests[request_id]
        if not turn.has_started or request.is_prefill_chunk:
            start = turn.pull.num_tokens if turn.pull else request.num_computed_tokens
            pending += request.num_tokens - start
    return Load(
        num_running=num_running,
        num_waiting=num_waiting,
        num_pending_prefill_tokens=pending,
        capacity_bytes=(len(tables.pool.blocks) - 1) * block_bytes,
        used_bytes=tables.num_used_blocks * block_bytes,
        parked_bytes=len(tables.free.parked) * block_bytes,
        leased_bytes=scheduler.exports.leases.num_blocks * block_bytes,
        quarantined_bytes=scheduler.imports.quarantined_bytes,
    )


def _device_uuid(rank: Any) -> str:
    """Runs in each rank, which may be on another host."""
    if rank.device is None or rank.device.type != "cuda":
        return ""
    return str(torch.cuda.get_device_properties(rank.device).uuid)


def _block_bytes(cache_config: Any) -> int:
    return int(cache_config.kv_cache_tensors[0].size // cache_config.num_blocks)
