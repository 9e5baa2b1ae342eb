"""Which states the pool should hold, and when each is worth writing."""

from collections.abc import Iterable
from dataclasses import dataclass

from cluster_api.keys import CHUNK_TOKENS, PrefixKeys
from kv_transfer.pool.names import ChainLink, PooledSnapshot

# A state that only just pays for its write waits no longer; each further multiple adds this many
# writes' time, in which the session's next turn will probably supersede it.
_WAIT_WRITES = 10
_MAX_WAIT_SECONDS = 60.0
# A difference this small is within the error of the estimates.
_NEGLIGIBLE_SECONDS = 0.15
_DECAY = 0.98
_USUAL_WRITE = 0.1, 1e8  # seconds and bytes


@dataclass
class _Rate:
    """Seconds for each unit, over recent samples. The first values are a prior that soon fades."""

    seconds: float
    units: float

    def add(self, seconds: float, units: float) -> None:
        self.seconds, self.units = self.seconds * _DECAY + seconds, self.units * _DECAY + units

    def seconds_for(self, units: float) -> float:
        return units * self.seconds / self.units


class WriteCosts:
    """Owns this worker's measured costs of computing tokens and of moving bytes to the pool."""

    def __init__(self, state_bytes: int, row_bytes: int) -> None:
        self._state_bytes, self._row_bytes = state_bytes, row_bytes
        self._compute, self._move = _Rate(0.1, 100), _Rate(*_USUAL_WRITE)

    def on_prefill(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= CHUNK_TOKENS:
            self._compute.add(seconds, num_tokens)

    def on_write(self, num_bytes: int, seconds: float) -> None:
        if num_bytes:
            self._move.add(seconds, num_bytes)

    def extra_wait_seconds(self, num_tokens: int, num_pooled_tokens: int) -> float | None:
        """For a state that the pool has `num_pooled_tokens` of. None if it is not worth writing."""
        read_seconds = self._move.seconds_for(self._state_bytes + num_tokens * self._row_bytes)
        if read_seconds > self._compute.seconds_for(num_tokens) + _NEGLIGIBLE_SECONDS:
            self._move.add(*_USUAL_WRITE)  # or one slow spell would stop writes for good
            return None
        # New rows are written once, whenever that is. Only the state is wasted if it is superseded.
        wasted = self._move.seconds_for(self._state_bytes)
        saved = self._compute.seconds_for(max(1, num_tokens - num_pooled_tokens))
        if wasted <= max(saved, _NEGLIGIBLE_SECONDS):
            return 0.0
        return min(_WAIT_WRITES * wasted * (wasted / saved - 1), _MAX_WAIT_SECONDS)


def link_at(keys: PrefixKeys, num_tokens: int) -> ChainLink:
    return ChainLink(num_tokens, keys.at(num_tokens), keys.chain[num_tokens // CHUNK_TOKENS])


def superseded_by(
    entry: PooledSnapshot, keys: PrefixKeys, turns: Iterable[PooledSnapshot]
) -> list[PooledSnapshot]:
    """Of `turns`, whose histories are prefixes of the entry's: those that it makes useless.

    They are the states of earlier turns, an answer that the client rewrote included, and the
    earlier parts of its own answer.
    """
    assert entry.history is not None
    return [
        other
        for other in turns
        if other.end.key != entry.end.key
        and (other.history != entry.history or is_answer_within(other, keys, entry.end.num_tokens))
    ]


def is_answer_within(entry: PooledSnapshot, keys: PrefixKeys, num_tokens: int) -> bool:
    length = entry.end.num_tokens
    return entry.is_answer and length <= num_tokens and keys.at(length) == entry.end.key
