"""What the adapters take from vLLM's insides. An upgrade that moves any of it fails here.

An override that vLLM no longer calls, or an attribute that it no longer reads, raises nothing.
"""

import inspect
import re

import pytest

pytestmark = pytest.mark.engine

OURS = "engine_host.vllm_adapter.scheduler", "kv_transfer.vllm_adapter.scheduler"
# Each override, and what vLLM's own method takes.
SCHEDULER_HOOKS = {
    "schedule": "throttle_prefills",
    "has_requests": "",
    "should_schedule": "",
    "update_from_output": "scheduler_output model_runner_output",
    "_handle_blocked_waiting_request": "request",
    "_get_local_prefix_cache_hit": "request max_cache_hit_length",
    "_mamba_block_aligned_split": (
        "request num_new_tokens num_new_local_computed_tokens num_external_computed_tokens"
    ),
    "_build_kv_connector_meta": "connector scheduler_output",
    "_free_request": "request delay_free_blocks",
}
# Attributes that we set, and a module that must go on reading each.
ASSIGNED = {
    "need_mamba_block_aligned_split": "vllm.v1.core.sched.scheduler",
    "prefill_stats": "vllm.v1.core.sched.scheduler",
    "kv_cache_block_copies": "vllm.v1.worker.gpu.model_runner",
    "free_block_queue": "vllm.v1.core.block_pool",
    "coordinator.cache_blocks": "vllm.v1.core.kv_cache_manager",
    "keep_decode_resume_state": "vllm.v1.core.single_type_kv_cache_manager",
    "request_block_hasher": "vllm.v1.engine.core",
    "_coord_store_port": "vllm.distributed.parallel_state",
    "data_parallel_rank_local": "vllm.v1.engine.core",
}
# What the block pool calls on its free queue and ours lacks, and why that is never reached.
NEVER_ASKED = {
    "popleft": "only before ours takes its place",
    "insert_before_cached": "only for blocks with a hash, and none has one",
    "iter_blocks_after": "only for sparse attention, whose cache is refused",
    "reset_cached_head": "only to reset vLLM's prefix cache, which no command does",
}


def source_of(module):
    from importlib.util import find_spec
    from pathlib import Path

    return Path(find_spec(module).origin).read_text()


def scheduler_hooks(rig):
    from vllm.v1.core.sched.scheduler import Scheduler

    ours = (cls for cls in type(rig.scheduler).__mro__ if cls.__module__.endswith(OURS))
    names = {name for cls in ours for name in vars(cls) if not name.startswith("_" * 2)}
    callers = source_of(Scheduler.__module__) + source_of("vllm.v1.engine.core")
    return {
        name: " ".join(list(inspect.signature(getattr(Scheduler, name)).parameters)[1:])
        for name in names
        if inspect.isfunction(getattr(Scheduler, name, None)) and f".{name}(" in callers
    }


def unknown_connector_methods(rig):
    ours = type(rig.scheduler.connector)
    inherited = {name for base in ours.__bases__ for name in dir(base)}
    methods = (name for name in vars(ours) if not name.startswith("_"))
    return [name for name in methods if name not in inherited]


def unread_attributes(rig):
    return [name for name, module in ASSIGNED.items() if f".{name}" not in source_of(module)]


def free_queue_uses(rig):
    used = set(re.findall(r"free_block_queue\.(\w+)", source_of("vllm.v1.core.block_pool")))
    return sorted(name for name in used if not hasattr(rig.scheduler.tables.free, name))


def test_vllm_still_calls_every_scheduler_hook_with_the_same_arguments(rig):
    assert rig.call(scheduler_hooks) == SCHEDULER_HOOKS


def test_every_connector_method_is_one_that_vllm_knows(rig):
    assert rig.call(unknown_connector_methods) == []


def test_vllm_still_reads_every_attribute_that_we_set(rig):
    assert rig.call(unread_attributes) == []


def test_our_free_queue_has_all_that_vllms_block_pool_uses(rig):
    assert rig.call(free_queue_uses) == sorted(NEVER_ASKED)
