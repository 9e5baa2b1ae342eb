"""A request, as the dispatcher follows it from arrival to end."""

from collections.abc import Callable, Set
from dataclasses import dataclass, field

from cluster_api.keys import PrefixKeys
from cluster_api.proto import generation_pb2 as pb
from router.prefix.history import PrefixMatch
from router.prefix.index import Resumable
from router.scheduling.backlog import PendingPrefill
from router.scheduling.sessions import SessionTurn, TrackedSession
from router.scheduling.types import Plan
from router.scheduling.worker_load import DecodeReservation, WorkerLoadTracker


@dataclass(eq=False)
class Ticket:
    """A request's place in line. Each `submit` ends in one callback, or in `finish`."""

    request: pb.GenerateRequest
    """Its `output_token_ids` grow as the answer does. A plan may add to its `checkpoints`."""
    on_plan: Callable[[Plan], None]
    on_refusal: Callable[[pb.Error], None]
    weights: str | None = None
    """Those of the worker that it was last placed on."""
    is_suspect: bool = False
    """A worker has died under it, so it goes to one worker: a pair could make that three."""
    trial_id: str = field(default="", kw_only=True)
    """The one worker that it may go to, which is reserved for it."""
    foreign_ids: Set[str] = frozenset()
    """The workers of another model than its gateway's. They never get it."""
    avoided: frozenset[str] = frozenset()
    """The workers, or the pool, at either end of its pulls that failed again and again."""
    version: str | None = None
    """The weights that it was last planned for, whether or not it was placed."""
    turn: SessionTurn = field(default_factory=SessionTurn)
    session: TrackedSession | None = None
    """Set when it passes the `SessionGate`."""

    @property
    def is_admitted(self) -> bool:
        """An answer that has begun neither waits nor is refused for load when it moves."""
        return self.weights is not None or bool(self.request.output_token_ids)


@dataclass(eq=False)
class QueueEntry:
    """What one `submit` left in the dispatcher."""

    ticket: Ticket
    keys: PrefixKeys
    waiting_since: float
    num_output_tokens: int
    """Expected."""
    seen: PrefixMatch = field(default_factory=PrefixMatch)
    resumable: dict[str, Resumable] = field(default_factory=dict)
    looked_up_at: int = -1
    """The index's `num_changes` when it gave `resumable`. A queued request is planned often."""
    deadline: float = float("inf")
    """It is refused if it is still queued then."""
    drain_seconds: float = 0.0
    """How long it holds up the queue behind it."""
    is_outnumbered: bool = False
    """Another tenant asks far more often than its own."""
    compute_seconds: float = 0.0
    """Of its prefill, as last planned."""
    due_at: float = 0.0
    """Orders one tenant's requests of one priority."""
    num_overtaking_tokens: int = 0
    """Of the prompts that have started while it found no room."""
    prefill: tuple[WorkerLoadTracker, PendingPrefill] | None = None
    stream: tuple[WorkerLoadTracker, DecodeReservation] | None = None
    prefilled_at: float = 0.0
    """Predicted."""
    is_timed: bool = False
    """Its first token is still to come, and will be held against that prediction."""
    reloading: tuple[str, ...] = ()
    """The workers that were told to bring its snapshot back from their host tiers."""
    is_in_play: bool = False
    """It counts as a running turn of its session."""
    is_expected_warm: bool = False
    """Its session was in play, so its snapshot should still be there."""

    @property
    def tenant(self) -> str:
        return self.ticket.request.tenant

    @property
    def is_scored(self) -> bool:
        """Its prompt's logprobs are wanted, so one worker computes all of it."""
        request = self.ticket.request
        return request.sampling.HasField("prompt_logprobs") and not request.output_token_ids
