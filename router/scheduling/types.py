"""What placement is given, and what it returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from cluster_api.proto.generation_pb2 import ROUTE_AUTO, Route
from router.cost.model import Speed, TransferCost
from router.prefix.index import POOL_PREFIX, Resumable


@dataclass(slots=True, eq=False)
class WorkerView:
    """One worker's sizes, speed and load."""

    id: str
    role: str
    group: str
    speed: Speed
    peer: TransferCost
    pool: TransferCost
    row_bytes: int = 0
    state_bytes: int = 0
    """0 for a model without a recurrent state, which resumes wherever it has rows."""
    num_ranks: int = 1
    max_tokens: int = 1 << 32
    max_running: int = 1 << 32
    step_tokens: int = 2048
    is_measured: bool = True
    """False while `speed` is still mostly a guess."""
    slowdown: float = 1.0
    """How many times longer its steps take than `speed` says."""
    num_prefills: int = 0
    backlog_seconds: float = 0.0
    """Of prefill that it has been given and has not done."""
    num_streams: int = 0
    """Answers that it is writing, or will be once their prefills end."""
    stream_seconds: float = 0.0
    """What its streams add to each step."""
    prefill_share: float = 0.0
    """Of the last seconds, the share that it spent on prompts."""
    busy_share: float = 0.0
    """The share that it spent in any step."""
    free_bytes: float = float("inf")
    """On one rank. Parked snapshots count as free."""
    pressure: float = 0.0
    """Orders workers that hold the same, the least loaded first."""
    _: KW_ONLY  # the order of the fields above is public
    prompts: Sequence[tuple[tuple[int, float], float]] = ()
    """The backlog's prompts: each one's `PendingPrefill.rank`, and its seconds."""
    num_unstarted: int = 0
    """Of `num_streams`, the ones whose prefills have not ended."""
    num_returning: float = 0.0
    """Sessions that it answered lately, and whose next turns are expected."""
    max_prefill_share: float = 0.5
    """Of its time, what steps with a prompt may take while it has streams."""
    rank_token_bytes: int = 0
    rank_request_bytes: int = 0
    """What a running request takes on one rank, beside its tokens. Both are 0 if unreported."""
    same_device: Sequence["WorkerView"] = field(default=(), repr=False)
    """The other workers that take turns on its GPUs."""
    lockstep: Sequence["WorkerView"] = field(default=(), repr=False)
    """The other data-parallel ranks of its group. Every step lasts as long as the slowest's."""

    @property
    def num_writing(self) -> int:
        return self.num_streams - self.num_unstarted

    @property
    def prompt_step_tokens(self) -> int:
        """The most prompt that it computes in one step, as things stand."""
        return max(1, self.step_tokens // 2) if self.num_writing else self.step_tokens

    @property
    def token_gap_seconds(self) -> float:
        """Between a stream's tokens, while it computes no prompt."""
        return self.speed.step * self.slowdown + self.stream_seconds

    @property
    def full_step_seconds(self) -> float:
        count = self.prompt_step_tokens
        return self.speed.prefill_seconds(0, count, count) * self.slowdown

    @property
    def token_bytes(self) -> int:
        """On one rank. Tensor parallelism alone repeats every row; DCP and stages divide them."""
        return self.rank_token_bytes or self.row_bytes

    def rank_bytes(self, num_tokens: int) -> int:
        """Of a snapshot, on one rank."""
        return num_tokens * self.token_bytes + self.state_bytes // self.num_ranks

    def running_bytes(self, num_tokens: int) -> int:
        """Of a running request, on one rank. Speculation adds a state for each drafted token."""
        return num_tokens * self.token_bytes + (self.rank_request_bytes or self.rank_bytes(0))


@dataclass(frozen=True, slots=True)
class PlacementRequest:
    """One request, as placement sees it."""

    num_tokens: int
    num_output_tokens: int = 256
    """Expected, not promised."""
    route: "Route.ValueType" = ROUTE_AUTO
    resumable: Mapping[str, Resumable] = field(default_factory=dict)
    rows: Mapping[str, int] = field(default_factory=dict)
    """Tokens whose rows a worker has, perhaps with no state at their end."""
    num_queued: int = 0
    """Requests that wait behind it."""
    priority: int = 0
    on_host: Collection[str] = field(default=(), kw_only=True)
    """The workers whose `resumable` snapshot is only in their host tier."""


@dataclass(frozen=True)
class Source:
    holder: str
    snapshot: Resumable

    @property
    def is_pool(self) -> bool:
        return self.holder.startswith(POOL_PREFIX)


@dataclass(frozen=True)
class Plan:
    decode: str
    prefill: str | None
    """None when the decode worker computes the prompt itself."""
    source: Source | None
    """What the first worker to compute pulls beforehand."""
    num_cached_tokens: int
    reason: str
    first_token_seconds: float = 0.0
    wait_seconds: float = 0.0
    """The part of `first_token_seconds` that is due to other requests' prefills."""
    compute_seconds: float = 0.0
    has_room: bool = True
    """Whether the decode worker has a slot, the memory, and time within the inter-token target."""
    can_start: bool = True
    """If not, the request should wait in the router, where it can still be overtaken or moved."""
    is_measured: bool = True
    """If not, its seconds are a guess: good enough to place by, but not to refuse by."""
    _: KW_ONLY
    num_first_rows: int = 0
    num_decode_rows: int = 0
    """The prompt's rows that the first worker to compute, and the decode worker, seem to hold."""
    min_resumed_tokens: int = 0
    """If the first worker has lost so much that it resumes fewer, another holder serves better."""
