"""What the snapshot manager needs from an engine, and what it tells its observers."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cluster_api.state_writes import WriteAbility
from kv_transfer.kinds import CacheKind
from kv_transfer.layout import Layout
from kv_transfer.messages import BlockIds, HostSpec
from kv_transfer.scheduler.request_state import RequestSnapshotState


@dataclass(frozen=True)
class CacheSpec:
    """What is fixed about an engine's cache once its ranks have allocated it."""

    layout: Layout
    traits: dict[str, str]
    """Two engines exchange snapshots only if these are equal."""
    num_ranks: int
    """Over all stages."""
    page_tokens: int
    """Every cache group has a page's edge at each multiple of this."""
    block_bytes: int
    """Of one block on one rank."""
    is_speculating: bool
    host: HostSpec = field(default_factory=HostSpec, kw_only=True)
    write_ability: WriteAbility = WriteAbility()  # noqa: RUF009


class EngineRequest(Protocol):
    """The engine's own record of a request, which only the engine changes."""

    request_id: str
    num_prompt_tokens: int
    num_computed_tokens: int
    """A step in flight is counted."""
    max_tokens: int
    is_prefill_chunk: bool
    num_nans_in_logits: int

    @property
    def num_tokens(self) -> int: ...
    @property
    def all_token_ids(self) -> Sequence[int]: ...
    @property
    def skip_reading_external_kv(self) -> bool:
        """Whether every token must be computed here, as for prompt logprobs."""


class BlockTables(Protocol):
    """The engine's allocator. A parked block counts as free; a pinned one is never reused."""

    block_sizes: list[int]
    """For each cache group, as is `kinds`."""
    kinds: list[CacheKind]

    @property
    def num_blocks(self) -> int: ...
    @property
    def num_used_blocks(self) -> int:
        """By requests and pins."""

    @property
    def num_parked_blocks(self) -> int:
        """Held by snapshots alone."""

    @property
    def idle_blocks(self) -> Container[int]:
        """Those that snapshots alone hold."""

    def allocate(self, num_blocks: int) -> list[int]:
        """Pinned blocks, for which snapshots may be evicted. So many must be free."""

    def pin(self, block_ids: Iterable[int]) -> None: ...
    def unpin(self, block_ids: Iterable[int]) -> None: ...
    def num_free_without(self, block_ids: Iterable[int]) -> int:
        """The free blocks that would be left if these were pinned."""

    def num_blocks_of(self, request_id: str) -> int: ...
    def of_request(self, request_id: str, num_tokens: int) -> BlockIds:
        """Where a request's first tokens are. Its state fits only if it stands just there."""

    def copy_states(self, blocks: BlockIds, num_tokens: int) -> bool:
        """Point `blocks` at copies of what the next token would change, if there is room.

        That is their states, and a packed page that is not full. The step copies before it runs.
        """

    def new_states(self) -> list[int] | None:
        """A block for each state, or else 0, pinned until the step has run. None if full."""


class SnapshotObserver:
    """Hooks into a request's life. They run on the engine's thread, and may call the manager."""

    def on_request_added(self, request: EngineRequest, state: RequestSnapshotState) -> None:
        """Just before the manager and the engine take it."""

    def on_leased_chunk(
        self, request: EngineRequest, state: RequestSnapshotState, end: int
    ) -> None:
        """The next step computes a request that has an `export_lease_id` up to token `end`."""

    def on_request_finished(
        self, request: EngineRequest, state: RequestSnapshotState, is_answer_unparked: bool
    ) -> None:
        """`is_answer_unparked`: it gave a whole answer, but speculation left no exact state."""


def has_states(tables: BlockTables) -> bool:
    """If so, as with a sliding window too, a snapshot serves only its own position."""
    return not all(kind.is_prefix for kind in tables.kinds)


def rows_of(tables: BlockTables, blocks: BlockIds, num_tokens: int) -> BlockIds:
    """The pages of a snapshot's first tokens, without its state."""
    groups = zip(blocks, tables.block_sizes, tables.kinds, strict=True)
    return tuple(
        ids[: -(-num_tokens // size)] if kind.is_prefix else [] for ids, size, kind in groups
    )
