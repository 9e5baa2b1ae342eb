"""vLLM's `EngineCore` in this process, with our scheduler and connector.

A process of its own would cost another gigabyte and a hop for every token. The host drives the
steps itself.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.request import Request, RequestStatus

from cluster_api.proto.worker_pb2 import Hello, Load
from cluster_api.state_writes import WriteAbility
from engine_host.engine import EngineObserver, StepResult
from engine_host.step_policy import StepPolicy
from engine_host.vllm_adapter import activity
from engine_host.vllm_adapter.data_parallel import DataParallelGroup
from engine_host.vllm_adapter.outputs import to_output
from engine_host.vllm_adapter.scheduler import AsyncPolicyScheduler, PolicyScheduler
from engine_host.vllm_adapter.sizes import rank_costs
from kv_transfer.scheduler.manager import SnapshotManager
from kv_transfer.scheduler.request_state import RequestSnapshotState

logger = logging.getLogger(__name__)

_LEAVING_POLL_SECONDS = 0.005
_DEAD_RANK_SECONDS = 10.0
_LOWEST_PRIORITY = 1 << 31


class _SnapshotEngineCore(EngineCore):
    """Gives our scheduler what vLLM would not: the policy, and the ranks' cache layout."""

    def __init__(self, *args: Any, step_policy: StepPolicy, worker_id: str) -> None:
        self._scheduler_options: dict[str, Any] = {
            "step_policy": step_policy,
            "worker_id": worker_id,
        }
        super().__init__(*args)
        self.request_block_hasher = None  # snapshots have keys of their own

    def _initialize_kv_caches(self, vllm_config: VllmConfig) -> Any:
        """vLLM makes the scheduler right after this."""
        cache_config = super()._initialize_kv_caches(vllm_config)
        of_ranks = self.model_executor.get_kv_connector_handshake_metadata()
        handshake = next(each[0, 0] for each in of_ranks if each and (0, 0) in each)
        scheduling = vllm_config.scheduler_config
        scheduler = AsyncPolicyScheduler if scheduling.async_scheduling else PolicyScheduler
        ability = min(self.collective_rpc(_write_ability))
        scheduling.scheduler_cls = partial(
            scheduler, handshake=handshake, write_ability=ability, **self._scheduler_options
        )
        return cache_config


class VllmEngine:
    """Implements `InferenceEngine`. It owns vLLM's engine, and with it the ranks' processes.

    Use it from the thread that made it: torch's device and stream belong to a thread. In a
    data-parallel group, every engine runs exactly one forward pass in each step of a wave.
    """

    def __init__(self, vllm_config: VllmConfig, policy: StepPolicy, worker_id: str) -> None:
        self.vllm_config, self._worker_id = vllm_config, worker_id
        parallel, self._has_dead_rank = vllm_config.parallel_config, False
        self.group = DataParallelGroup(parallel) if parallel.data_parallel_size > 1 else None
        arguments = vllm_config, Executor.get_class(vllm_config), True, self._on_rank_death
        self.core = _SnapshotEngineCore(*arguments, step_policy=policy, worker_id=worker_id)
        self._scheduler: PolicyScheduler = self.core.scheduler
        self.snapshots: SnapshotManager = self._scheduler.snapshots
        self.is_cpu: bool = vllm_config.device_config.device_type == "cpu"
        self.is_synchronous: bool = self.is_cpu and parallel.distributed_executor_backend == "uni"
        self._activity_store: Any = None
        self.max_context_tokens: int = self._scheduler.max_model_len
        self.max_logprobs: int = vllm_config.model_config.max_logprobs

    def describe(self) -> Hello:
        """The part of a worker's hello that its engine decides."""
        model, scheduling = self.vllm_config.model_config, self.vllm_config.scheduler_config
        spec, parallel = self.snapshots.spec, self.vllm_config.parallel_config
        costs = rank_costs(self._scheduler.kv_cache_manager, spec.block_bytes)
        return Hello(
            worker_id=self._worker_id,
            traits=spec.traits,
            max_tokens=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            block_size=spec.page_tokens,
            tensor_parallel_size=parallel.tensor_parallel_size,
            pipeline_parallel_size=parallel.pipeline_parallel_size,
            decode_context_parallel_size=parallel.decode_context_parallel_size,
            rank_bytes_per_token=costs.token,
            rank_bytes_per_request=costs.request,
            row_bytes_per_token=spec.layout.row_bytes(),
            state_bytes=spec.layout.state_bytes(),
            max_running=scheduling.max_num_seqs,
            max_step_tokens=scheduling.max_num_batched_tokens,
            failure_domain=self.group.name if self.group else self._worker_id,
            devices=filter(None, self.core.collective_rpc(_device_uuid)),
        )

    def add_observer(self, observer: EngineObserver) -> None:
        self._scheduler.observers.append(observer)

    def add_progress_listener(self, listener: Callable[[], None]) -> None:
        if has_kv_transfer_group():  # a rank in another process cannot call back
            get_kv_transfer_group().worker.add_progress_listener(listener)
        if self.group:
            self.group.listen(listener)

    def add_work_listener(self, listener: Callable[[], None]) -> None:
        parallel = self.vllm_config.parallel_config
        if self.group:
            address = self.group.address
        elif parallel.distributed_executor_backend != "uni":
            self._activity_store, address = activity.open_store(parallel)
        else:
            return
        self.core.collective_rpc(activity.count_work, args=(address,))
        activity.listen_for_work(address, listener)

    @property
    def has_work(self) -> bool:
        if self._has_dead_rank:
            raise RuntimeError("a rank of this engine has died")
        is_called = self.group is not None and self.group.is_due
        return bool(is_called or self._scheduler.has_requests() or self.core.batch_queue)

    @property
    def has_finished_pulls(self) -> bool:
        return bool(self._scheduler.finished_recving_kv_req_ids)

    @property
    def has_spare_compute(self) -> bool:
        running = self._scheduler.running
        has_slot = len(running) < self._scheduler.max_num_active_reqs
        return has_slot and not any(request.is_prefill_chunk for request in running)

    def step(self) -> StepResult:
        group = self.group if self.group and self.group.before_step(self._needs_model) else None
        batches, did_compute = self.core.step_fn()
        self.core.post_step(did_compute)
        if group:
            if not did_compute:
                self.core.execute_dummy_batch()
            group.after_step(self._needs_model)
            did_compute = True
        outputs = [one for batch in (batches or {}).values() for one in batch.outputs]
        with_nan = [one.request_id for one in outputs if one.num_nans_in_logits]
        return StepResult(list(map(to_output, outputs)), did_compute, with_nan)

    def add_request(self, request: Request, state: RequestSnapshotState) -> None:
        self.snapshots.add_request(request, state)
        self.core.add_request(request)

    def add_replay(
        self, request_id: str, answered: Request, num_tokens: int, state: RequestSnapshotState
    ) -> None:
        """With the answer as prompt and one token to sample, it ends on an exact state."""
        request = Request(
            request_id,
            answered.all_token_ids[:num_tokens],
            SamplingParams(max_tokens=1, temperature=0),
            None,
            mm_features=answered.mm_features,
            priority=_LOWEST_PRIORITY,
        )
        request.prefill_stats = None
        self.snapshots.add_request(request, state)
        self._scheduler.add_request(request)

    def abort(self, request_id: str) -> None:
        self.core.abort_requests([request_id])

    def stop_early(self, request_id: str) -> None:
        request = self._scheduler.requests[request_id]
        num_sampled = request.num_output_tokens + max(1, request.num_output_placeholders)
        request.max_tokens = min(request.max_tokens, num_sampled)

    def is_running(self, request_id: str) -> bool:
        return bool(self._scheduler.requests[request_id].status == RequestStatus.RUNNING)

    def recent_request_ids(self) -> Iterable[str]:
        return chain(self._scheduler.requests, self._scheduler.finished_req_ids)

    def measure_load(self) -> Load:
        return self.snapshots.measure_load(*self._scheduler.get_request_counts())

    def leave_group(self, seconds: float) -> None:
        """Keep stepping until the other ranks can leave too: they cannot run without this one."""
        deadline = time.monotonic() + seconds
        while self.group and not self.group.are_all_leaving and time.monotonic() < deadline:
            self.group.is_leaving = True
            if not self.step().did_compute:
                time.sleep(_LEAVING_POLL_SECONDS)

    def close(self) -> None:
        """Never raises, which would hide the error that ended the worker."""
        try:
            self.core.shutdown()
        except Exception as error:
            logger.warning("vLLM did not shut down cleanly (%s)", error)

    @property
    def _needs_model(self) -> bool:
        return bool(self._scheduler.has_unfinished_requests() or self._scheduler.has_observer_work)

    def _on_rank_death(self) -> None:
        self._has_dead_rank = True
        # Under vLLM's Ray executor, a step in flight goes on waiting for that rank.
        deadline = threading.Timer(_DEAD_RANK_SECONDS, os._exit, [1])
        deadline.daemon = True
        deadline.start()


def _write_ability(rank: Any) -> WriteAbility:
    """Runs in each rank. One of the operator's own worker class writes no state."""
    return getattr(rank, "write_ability", WriteAbility())


def _device_uuid(rank: Any) -> str:
    """Runs in each rank, which may be on another host."""
    if rank.device is None or rank.device.type != "cuda":
        return ""
    return str(torch.cuda.get_device_properties(rank.device).uuid)
