"""The vLLM connector, and the messages that vLLM carries for it."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm._custom_ops import swap_blocks_batch
from vllm.config import VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.request import Request

from cluster_api.config import Config
from kv_transfer.kinds import CacheKind
from kv_transfer.layout import Layout, fingerprint
from kv_transfer.messages import HostSpec, RankJobs, RankResults
from kv_transfer.scheduler.manager import SnapshotManager
from kv_transfer.vllm_adapter.regions import cache_memory, group_kinds
from kv_transfer.vllm_adapter.traits import engine_traits
from kv_transfer.worker.connector_worker import SnapshotConnectorWorker
from kv_transfer.worker.host_memory import HostMemory


@dataclass
class SnapshotConnectorMetadata(KVConnectorMetadata):
    jobs: RankJobs


@dataclass
class SnapshotConnectorWorkerMetadata(KVConnectorWorkerMetadata):
    of_ranks: list[RankResults]

    def aggregate(
        self, other: "SnapshotConnectorWorkerMetadata"
    ) -> "SnapshotConnectorWorkerMetadata":
        return SnapshotConnectorWorkerMetadata(self.of_ranks + other.of_ranks)


@dataclass
class SnapshotHandshakeMetadata(KVConnectorHandshakeMetadata):
    layout: Layout
    traits: dict[str, str]
    host: HostSpec
    kinds: list[CacheKind]
    """For each cache group."""


def baton_config(vllm_config: VllmConfig) -> Config:
    return Config.model_validate(vllm_config.kv_transfer_config.kv_connector_extra_config["baton"])


def _all_gather(value: Any) -> list[Any]:
    """Over this engine's ranks. vLLM's world group would have other data-parallel ranks too."""
    values = [value]
    for group in (get_tp_group(), get_pp_group()):
        parts = [values] * group.world_size
        if group.world_size > 1:
            torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
        values = [each for part in parts for each in part]
    return values


class SnapshotConnector(KVConnectorBase_V1, SupportsHMA):
    """Forwards vLLM's calls, and decides nothing.

    vLLM makes one beside the scheduler, which forwards to the `SnapshotManager` on the engine's
    thread, and one on each rank, which forwards to its `worker` on the model's thread. vLLM fixes
    the constructor's arguments, so each gets its target in a start-up hook.
    """

    worker: SnapshotConnectorWorker
    _snapshots: SnapshotManager

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """A token's heads lie together, so a range of rows is one piece. MLA has one head."""
        speculation = vllm_config.speculative_config
        models = vllm_config.model_config, speculation and speculation.draft_model_config
        return None if all(model.use_mla for model in models if model) else "LBNHC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> KVCacheAccess:
        protocol = kv_transfer_config.kv_connector_extra_config["baton"]["transfer"]["protocol"]
        return KVCacheAccess.LEGACY_IPC if protocol == "nvlink_intra" else KVCacheAccess.REGISTERS

    # On each rank.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._tensors = kv_caches

    def on_kv_cache_ready(self) -> None:
        config = baton_config(self._vllm_config)
        tp_group, cache_config = get_tp_group(), self._kv_cache_config
        rank = get_pp_group().rank_in_group * tp_group.world_size + tp_group.rank_in_group
        memory = cache_memory(self._vllm_config, cache_config, self._tensors, rank, _all_gather)
        traits = engine_traits(self._vllm_config, config.worker.weights_id) | memory.layout.traits()
        host = HostMemory(config.host_cache, memory, _all_gather)
        kinds = group_kinds(memory)
        self._handshake = SnapshotHandshakeMetadata(memory.layout, traits, host.spec, kinds)
        self.worker = SnapshotConnectorWorker(
            config, memory, fingerprint(traits), host, swap_blocks_batch, _all_gather
        )

    def get_handshake_metadata(self) -> SnapshotHandshakeMetadata:
        return self._handshake

    def bind_connector_metadata(self, connector_metadata: SnapshotConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.worker.start_pulls(connector_metadata.jobs)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Pulls have started already: vLLM calls this only after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole pull has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Peers read from the cache itself."""

    def wait_for_save(self) -> None:
        self.worker.seal(self._get_connector_metadata().jobs)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        reports = self.worker.take_finished_pulls()
        return KVConnectorTransferResults(
            finished_recving={report.attempt_id for report in reports},
            failed_recving={report.attempt_id for report in reports if report.error},
        )

    def build_connector_worker_meta(self) -> SnapshotConnectorWorkerMetadata | None:
        results = self.worker.take_rank_results()
        return SnapshotConnectorWorkerMetadata([results]) if results else None

    # Beside the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """The scheduler has it already. vLLM's default refuses a pipeline."""

    def bind_snapshot_manager(self, snapshots: SnapshotManager) -> None:
        self._snapshots = snapshots

    @property
    def requires_kv_delivery(self) -> bool:
        """A lease pins what was offered, so a preemption takes nothing back."""
        return False

    def may_load_async(self, request: Request) -> bool:
        return self._snapshots.pulls.is_expected(request.request_id)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        num_tokens = self._snapshots.pulls.num_planned_tokens(request.request_id)
        return (num_tokens - num_computed_tokens, True) if num_tokens else (0, False)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._snapshots.pulls.start(request.request_id)

    def build_connector_meta(self, scheduler_output: Any) -> SnapshotConnectorMetadata:
        return SnapshotConnectorMetadata(self._snapshots.take_rank_jobs())

    def update_connector_output(self, connector_output: Any) -> None:
        results = connector_output.kv_connector_worker_meta
        self._snapshots.on_rank_results(results.of_ranks if results else [])

    def has_pending_push_work(self) -> bool:
        return self._snapshots.has_rank_work

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        return False, None
