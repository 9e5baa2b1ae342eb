"""What a worker knows of one attempt beyond what vLLM does."""

from dataclasses import dataclass, field
from enum import StrEnum

from cluster_api.keys import PrefixKeys
from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.worker_pb2 import Pull
from cluster_api.state_writes import WriteAbility
from kv_transfer.scheduler.cache import Match, SnapshotCache
from kv_transfer.scheduler.chunks import chunk_end, states_inside
from kv_transfer.scheduler.retention import Reason


class MissReason(StrEnum):
    """Why a turn computes what it does not resume."""

    NEW_TOKENS = "new_tokens"
    NO_STATE = "no_state"
    EVICTED = "evicted"
    PULL_FAILED = "pull_failed"
    POOL_MISS = "pool_miss"
    UNCACHEABLE = "uncacheable"


@dataclass
class RequestSnapshotState:
    """Made on the intake thread. From then on the `SnapshotManager` owns it, on the engine's.

    `keys` never has a token that the engine's request lacks, except the last one of a prefill.
    """

    keys: PrefixKeys
    cuts: dict[int, Reason] = field(default_factory=dict)
    """Positions still ahead at which to keep the state."""
    rungs: dict[int, Reason] = field(default_factory=dict)
    """Positions still ahead near which to keep the state, in order."""
    pull: Pull | None = None
    """Cleared when the pull has ended, one way or another."""
    export_lease_id: str = ""
    next_offered_row: int = 0
    reuse: Reuse = field(default_factory=Reuse)
    resumed_key: bytes = b""
    """Of the parked snapshot that the last lookup chose."""
    is_extending: bool = False
    """Whether it resumed at the end of an answer, as a pull is taken to."""
    num_idle_lookups: int = 0
    num_reloads: int = 0
    has_started: bool = False
    is_probe: bool = False
    """A warm-up or a canary: it parks only at its cuts, and nothing counts or pools it."""
    is_replay: bool = False
    """The worker's own pass over a finished answer: it is no use of a snapshot, and yields."""
    is_prefill: bool = field(init=False)
    """It stays true once its lease has ended."""
    num_history_tokens: int = field(init=False)
    """What the session's next turn starts with, whatever becomes of this one's answer."""

    def __post_init__(self) -> None:
        self.is_prefill = bool(self.export_lease_id)
        ends = (cut for cut, reason in self.cuts.items() if reason.is_of_one_turn)
        self.num_history_tokens = min(ends, default=0)

    def chunk_end(self, chunk: range, num_tokens: int, ability: WriteAbility) -> int:
        """Where a chunk of its `num_tokens` must stop.

        One that would write the preamble's first state ends at its second, unless it is the last.
        """
        if any(chunk.start < cut < chunk.stop for cut in self.cuts):
            return chunk_end(self.cuts, chunk, num_tokens, ability)
        preamble = [rung for rung, why in self.rungs.items() if why == Reason.PREAMBLE]
        inside = [rung for rung in preamble if chunk.start < rung < chunk.stop < num_tokens]
        return inside[-1] if len(inside) > ability.max_states > 0 else chunk.stop

    def settle_cuts(self, chunk: range, ability: WriteAbility) -> dict[int, Reason]:
        """Which states the chunk's pass writes. Others may move to its start, in `cuts`."""
        if self.rungs:
            self.settle_rungs(chunk.start, chunk.stop, ability.max_states > 0)
        inside = states_inside(self.cuts, chunk, ability)
        if reason := inside.pop(chunk.start, None):
            self.cuts.setdefault(chunk.start, reason)
        return inside

    def settle_rungs(self, start: int, end: int, can_write: bool) -> None:
        """A rung inside the chunk from `start` to `end` moves back to the chunk's start.

        If the pass has no other state to write, it writes the preamble's in its place. The first
        chunk has no state at its start, so without a preamble it writes its last rung.
        """
        inside = {rung: why for rung, why in self.rungs.items() if start <= rung < end}
        self.rungs = {rung: why for rung, why in self.rungs.items() if rung >= end}
        if inside and can_write and not any(start < cut < end for cut in self.cuts):
            best = max(inside, key=lambda rung: (inside[rung].chance, rung))
            if inside[best] == Reason.PREAMBLE or not start:
                self.cuts.setdefault(best, inside.pop(best))
        if inside and start:
            self.cuts.setdefault(start, max(inside.values(), key=lambda why: why.chance))

    def supersede_earlier(self, cache: SnapshotCache, start: int) -> None:
        """It starts there, so its session's earlier states are spent.

        One that starts past the end of its history keeps no state there. The latest before its
        prompt's end then stays, for a next turn that parts just short of that.
        """
        limit, reason = start - (start in self.cuts), self.cuts.get(start, Reason.PROMPT_END)
        if self.num_history_tokens <= start and reason == Reason.PROMPT_END:
            limit = cache.match(self.keys, limit).num_resumable_tokens - 1
        cache.supersede(self.keys, max(limit, 0))

    def explain_ending(self, num_tokens: int, is_answer: bool) -> Reason:
        """Why the state at which the request has ended is kept."""
        reason = self.cuts.get(num_tokens, Reason.ANSWER_END if is_answer else Reason.PROMPT_END)
        return Reason.HANDED_OFF if reason == Reason.PROMPT_END and self.is_prefill else reason

    def note_lookup(self, match: Match, num_resumed: int, is_cacheable: bool) -> None:
        """The engine may look several times before there is memory; the last look counts."""
        if match.num_rows > num_resumed:
            # These tokens were seen before, but no state was kept at their end.
            self.cuts.setdefault(match.num_rows, Reason.SHARED_PREFIX)
        if self.has_started:
            return
        self.reuse.source = Reuse.LOCAL if num_resumed else Reuse.NONE
        if self.reuse.miss_reason in (MissReason.PULL_FAILED, MissReason.POOL_MISS):
            return
        if not is_cacheable:
            self.reuse.miss_reason = MissReason.UNCACHEABLE
        elif match.num_evicted_tokens > num_resumed:
            self.reuse.miss_reason = MissReason.EVICTED
        else:
            is_seen = match.num_rows > num_resumed
            self.reuse.miss_reason = MissReason.NO_STATE if is_seen else MissReason.NEW_TOKENS
