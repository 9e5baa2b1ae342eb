"""What the scheduler asks of each rank in one step, and what the rank answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cluster_api.proto.snapshot_pb2 import Offer, Shard
from cluster_api.state_writes import StateWrite

BlockIds = tuple[list[int], ...]
"""For each cache group, the blocks of `CacheKind.pages`."""
WITHDRAWN = "the request ended"
"""The error of a pull that stopped only because nobody waits for it."""


@dataclass(frozen=True)
class PullJob:
    """Fill `blocks` with the snapshot of `key`.

    |  pages shared with `held`  |  copied from `held`  |  pulled  | zeroed |
    0                      copied.start          copied.stop   num_tokens
    """

    attempt_id: str
    key: bytes
    num_tokens: int
    blocks: BlockIds
    held: BlockIds
    copied: range
    chain: Sequence[bytes] = ()
    """Given if the source is the pool: the keys of the snapshot's whole chunks."""


@dataclass(frozen=True)
class PullReport:
    attempt_id: str
    error: str
    moved_bytes: int
    seconds: float


@dataclass(frozen=True)
class PoolWrite:
    id: int
    key: bytes
    num_tokens: int
    chain: Sequence[bytes]
    blocks: BlockIds
    writer: str
    labels: Sequence[str] = ()
    """The names of the entry's objects that have no bytes."""
    on_host: Sequence["BlockCopy"] = ()
    """If given, the bytes are in these slots of the host tier, and `blocks` are its ids."""


@dataclass(frozen=True)
class Remove:
    id: int
    names: Sequence[str]


@dataclass(frozen=True)
class Purge:
    id: int


@dataclass(frozen=True)
class Distrust:
    id: int
    writer: str
    markers: Sequence[str] = ()
    """Of the entries that may be the writer's."""


PoolJob = PoolWrite | Remove | Purge | Distrust


@dataclass(frozen=True)
class PoolReport:
    job_id: int
    error: str
    moved_bytes: int
    seconds: float = 0.0


class HostSpec(NamedTuple):
    """The host tier, as the ranks have allocated it."""

    num_slots: int = 0
    slot_bytes: int = 0
    num_sharers: int = 1
    """The ranks that map the same slots. If 1, each has its own."""
    slots_per_block: tuple[int, ...] = ()
    """For each cache group."""


class BlockCopy(NamedTuple):
    group: int
    page: int
    """Its position in the snapshot's group."""
    block: int
    host_block: int
    slots: list[int]
    """One for all ranks, or one for each."""


@dataclass(frozen=True)
class HostJob:
    """Copy some of a snapshot's blocks to the host tier, or back."""

    id: int
    is_save: bool
    num_tokens: int
    blocks: BlockIds
    copies: list[BlockCopy]


@dataclass(frozen=True)
class HostReport:
    job_id: int
    bad_blocks: list[int]
    """Host blocks that are damaged, or were not copied."""
    moved_bytes: int
    seconds: float


@dataclass
class RankJobs:
    seals: list[Offer] = field(default_factory=list)
    """Offers that lack their shards, to be sealed once this step has run."""
    pulls: list[PullJob] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    """From peers, for pulls that have started."""
    pool: list[PoolJob] = field(default_factory=list)
    """To be started once this step has run."""
    state_writes: list[StateWrite] = field(default_factory=list)
    """For the model to make within this step."""
    host: list[HostJob] = field(default_factory=list)
    """Reloads start before this step, and saves once it has run."""
    on_host: dict[str, list[BlockCopy]] = field(default_factory=dict)
    """By lease, the blocks of those `seals` that are in the host tier."""


@dataclass(frozen=True)
class LateShard:
    """A shard whose checksums the GPU has queued. They are awaited with the step's own output."""

    finish: Callable[[], Shard]

    def __reduce__(self) -> Any:
        """Another process gets the shard itself."""
        return self.finish().__reduce__()


@dataclass
class RankResults:
    shards: list[tuple[str, int, int, Shard | LateShard]] = field(default_factory=list)
    """The lease, the part's first row and the rank, with that rank's shard."""
    pulls: list[PullReport] = field(default_factory=list)
    pool: list[PoolReport] = field(default_factory=list)
    quarantined_bytes: int = 0
    host: list[HostReport] = field(default_factory=list)
