"""Which of a prompt's cuts end a chunk, and which are written from inside its pass."""

from collections.abc import Mapping

from cluster_api.state_writes import NEAR_END_SHARE, WriteAbility
from kv_transfer.scheduler.retention import Reason, log_worth

Cuts = Mapping[int, Reason]
_LONG_PREFIX_TOKENS = 2048


def chunk_end(cuts: Cuts, chunk: range, num_tokens: int, ability: WriteAbility) -> int:
    """Where a chunk of a request with `num_tokens` must stop.

    The chunk that reaches the first token is never cut short for a kernel that writes any state.
    An earlier one is, at a state that other requests may wait for and the kernel cannot write.
    """
    written = states_inside(cuts, chunk, ability)
    for cut in sorted(cut for cut in cuts if chunk.start < cut < chunk.stop):
        is_awaited = chunk.stop < num_tokens and not cuts[cut].is_of_one_turn
        # Past the last token lie only drafts, which must not reach a state.
        if not ability.max_states or cut >= num_tokens or (is_awaited and cut not in written):
            return cut
    return chunk.stop


def states_inside(cuts: Cuts, chunk: range, ability: WriteAbility) -> dict[int, Reason]:
    """The cuts that save the most, each moved back to a place that the kernel can write.

    That place may be the chunk's start.
    """
    inside = sorted(cut for cut in cuts if chunk.start < cut < chunk.stop)
    worth = {
        cut: _worth(cuts[cut], cut - before)
        for before, cut in zip([chunk.start, *inside], inside, strict=False)
    }
    best = sorted(inside, key=worth.__getitem__, reverse=True)[: ability.max_states]
    places = {}
    for cut in sorted(best):
        offset = cut - chunk.start
        if cuts[cut] == Reason.NEAR_END and ability.max_states == 1:
            offset -= int(offset * NEAR_END_SHARE)
        places[chunk.start + offset - offset % ability.alignment] = cuts[cut]
    return places


def _worth(reason: Reason, num_saved_tokens: int) -> tuple[bool, float]:
    """A long prefix serves many sessions, while a turn also leaves the end of its answer."""
    is_shared = reason in (Reason.CHECKPOINT, Reason.SHARED_PREFIX)
    is_long = num_saved_tokens >= _LONG_PREFIX_TOKENS
    return is_shared and is_long, log_worth(reason.chance, num_saved_tokens, 1)
