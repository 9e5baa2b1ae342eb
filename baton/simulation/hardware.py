"""What a simulated worker is: its speeds, sizes and links."""

from collections.abc import Mapping, Sequence
from operator import mul
from pathlib import Path
from typing import Annotated, Any

from pydantic import ByteSize, Field, NonNegativeInt, PositiveInt, ValidationError

from cluster_api.config.host_cache import HostCacheConfig
from cluster_api.config.load import read_settings
from cluster_api.config.section import Bytes, Section
from cluster_api.errors import UserError
from cluster_api.keys import floor_to_chunk
from cluster_api.proto.worker_pb2 import Hello, Step
from router.cost.model import RELOAD, Speed, SpeedWithHistory, TransferCost, amounts_of

_Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_CPU_LADDER_MIN_TOKENS = 256
_MIN_PAGE_TOKENS = 256
# A worker's own default: four times the cache, up to an eighth of a third of a 2 TB machine.
_HOST_MULTIPLE, _MAX_HOST_BYTES = 4, 80_000_000_000


class Machine(Section):
    """One worker. The defaults are K3's real sizes, at speeds assumed for eight B300s at TP8."""

    step_seconds: _Positive = 0.01
    prefill_step_seconds: _Rate = 0.0
    launch_seconds: _Rate = 0.0
    """The least that a step with a prompt takes. The device is free for what kernels leave."""
    prefill_token_seconds: _Positive = 5e-5
    prefill_pair_seconds: _Rate = 1.8e-10
    history_token_seconds: _Rate = 0.0
    decode_seconds: _Rate = 3e-4
    decode_pair_seconds: _Rate = 4.6e-9
    pull_seconds: _Rate = 0.005
    pull_byte_seconds: _Rate = 1 / 25e9
    pool_seconds: _Rate = 0.01
    pool_byte_seconds: _Rate = 1 / 12.5e9
    reload_seconds: _Rate = RELOAD.pull
    reload_byte_seconds: _Rate = RELOAD.byte
    row_bytes: PositiveInt = 27_648
    state_bytes: NonNegativeInt = 449_372_160
    num_ranks: PositiveInt = 8
    capacity_bytes: Annotated[Bytes, Field(gt=0)] = ByteSize(60_000_000_000)
    """Of one rank, which holds every row and its share of each state."""
    host_bytes: Annotated[Bytes, Field(ge=0)] | None = None
    """One rank's host tier."""
    block_tokens: PositiveInt = 1536
    max_tokens: PositiveInt = 1_048_576
    max_running: PositiveInt = 128
    step_tokens: PositiveInt = 4096
    is_gpu: bool = True
    """Decides the router's first guess of its speed."""
    ladder_min_tokens: NonNegativeInt = 8192
    """A worker's default for `retention.ladder_min_tokens`."""

    @property
    def speed(self) -> Speed:
        prefill = self.prefill_token_seconds, self.prefill_pair_seconds
        decode = self.decode_seconds, self.decode_pair_seconds
        chunk = self.prefill_step_seconds, self.history_token_seconds
        return SpeedWithHistory.of(self.step_seconds, *prefill, *decode, *chunk)

    @property
    def host_tier_bytes(self) -> int:
        default = min(_HOST_MULTIPLE * self.capacity_bytes, _MAX_HOST_BYTES)
        return default if self.host_bytes is None else self.host_bytes

    def time_step(self, step: Step) -> tuple[float, float]:
        """The seconds of its kernels and of their launch, which overlap."""
        kernels = sum(map(mul, self.speed.rates, amounts_of(step)))
        return kernels, self.launch_seconds if step.num_chunks else 0.0

    def link(self, is_pool: bool) -> TransferCost:
        if is_pool:
            return TransferCost(self.pool_seconds, self.pool_byte_seconds)
        return TransferCost(self.pull_seconds, self.pull_byte_seconds)

    @property
    def page_tokens(self) -> int:
        """Only sets how coarsely memory is counted. Smaller pages would be slow to simulate."""
        return floor_to_chunk(max(self.block_tokens, _MIN_PAGE_TOKENS))

    @property
    def context_tokens(self) -> int:
        """The longest request that fits both the model and the cache."""
        room = self.capacity_bytes - self.state_bytes // self.num_ranks
        return max(1, min(self.max_tokens, room // self.row_bytes - 2 * self.block_tokens))

    def hello(self, worker_id: str, role: str, device: str = "") -> Hello:
        return Hello(
            worker_id=worker_id,
            role=role,
            max_tokens=self.context_tokens,
            tensor_parallel_size=self.num_ranks,
            row_bytes_per_token=self.row_bytes,
            state_bytes=self.state_bytes,
            max_running=self.max_running,
            max_step_tokens=self.step_tokens,
            devices=[device or worker_id] if self.is_gpu else [],
        )


_PREFILL_DEFAULTS = {"max_running": 32, "step_tokens": 16_384}


class Hardware(Section):
    prefill: Machine = Machine.model_validate(_PREFILL_DEFAULTS)
    decode: Machine = Machine()
    frontend_seconds: _Rate = 0.01
    """What the gateway and the router add to each first token."""
    shares_device: bool = False
    """Whether all workers take turns on one GPU."""

    def with_host_tiers(self, config: HostCacheConfig) -> "Hardware":
        """Where the settings give a size, it is taken."""
        machines = {
            role: getattr(self, role).model_copy(update={"host_bytes": size})
            for role in ("prefill", "decode")
            if (size := config.for_role(role).memory_bytes) is not None
        }
        return self.model_copy(update=machines)


def read_hardware(path: Path) -> Hardware:
    """Top-level machine fields apply to both roles. Raises UserError."""
    if not (given := read_settings(path)):
        raise UserError(f"{path} holds no setting, such as prefill_token_seconds: 0.00005")
    both = {name: given.pop(name) for name in list(given) if name in Machine.model_fields}
    for role, defaults in (("prefill", _PREFILL_DEFAULTS), ("decode", {})):
        if isinstance(own := given.get(role) or {}, dict):
            given[role] = {**defaults, **both, **own}
    try:
        return Hardware.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def measured_hardware(workers: Sequence[Mapping[str, Any]]) -> Hardware:
    """From `/v1/cluster`, where the router lists the costs that it has learnt."""
    machines = {}
    for worker in workers:
        if worker["state"] == "ready" and worker.get("costs"):
            sizes = {"block_tokens": worker["block_size"], "max_tokens": worker["max_tokens"]}
            fields = {**worker["costs"], **sizes, "capacity_bytes": worker["capacity_bytes"]}
            fields["host_bytes"] = worker.get("host_capacity_bytes", 0)
            if worker["traits"].get("device") == "cpu":
                fields |= {"ladder_min_tokens": _CPU_LADDER_MIN_TOKENS, "is_gpu": False}
            machines[worker["role"]] = Machine.model_validate(fields)
    if "decode" not in machines:
        raise UserError("the cluster has no decode worker to measure")
    return Hardware(prefill=machines.get("prefill", machines["decode"]), decode=machines["decode"])
