"""Which version of the weights a request goes to."""

from collections import Counter
from collections.abc import Mapping, Sequence

from cluster_api.proto.rollout_pb2 import RolloutRecord
from router.prefix.index import POOL_PREFIX, Resumable
from router.rollout.shares import draw_version, effective_percents
from router.scheduling.sessions import ends_earlier_turn
from router.scheduling.ticket import QueueEntry
from router.scheduling.types import WorkerView


def choose_version(
    entry: QueueEntry,
    views: Sequence[WorkerView],
    weights_of: Mapping[str, str],
    record: RolloutRecord,
    resumable: Mapping[str, Resumable],
    group_of: Mapping[str, str],
) -> str:
    """One that a decode worker in `views` has. `weights_of` is by group, and `group_of` by id."""
    decoders = [view for view in views if view.role == "decode"] or views
    groups = Counter(view.group for view in decoders)
    num_workers = Counter[str]()
    for group, count in groups.items():
        num_workers[weights_of[group]] += count
    ticket, percents = entry.ticket, effective_percents(record, num_workers)
    if ticket.weights in percents:
        return ticket.weights  # an answer goes on with the weights that began it
    may_stay = {v for v, share in percents.items() if share or not record.shares.moves_sessions}
    # Snapshots come first: every router sees them, and this one may have missed some turns.
    turns = [
        (snapshot.num_tokens, weights_of.get(group_of.get(holder) or _pool_group(holder)))
        for holder, snapshot in resumable.items()
        if ends_earlier_turn(ticket.request, ticket.turn, snapshot.num_tokens)
    ]
    known = ticket.turn.weights
    turns.append((ticket.turn.num_known_tokens, known))
    for _, version in sorted(turns, key=lambda it: (it[0], it[1] == known), reverse=True):
        if (
            version is not None
            and (version in may_stay or ticket.is_admitted)
            and version in percents
        ):
            return version
    return draw_version(percents, ticket.request.session_id or ticket.request.request_id)


def _pool_group(holder: str) -> str:
    return holder.removeprefix(POOL_PREFIX)
