"""What `prefill_worker` and `decode_worker` add to the host. Every engine loads both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from cluster_api.proto.generation_pb2 import Output
from cluster_api.proto.worker_pb2 import Submit
from engine_host.engine import InferenceEngine
from engine_host.session import RouterSession
from engine_host.traces import AttemptArrival, AttemptTrace
from kv_transfer.scheduler.interfaces import EngineRequest
from kv_transfer.scheduler.request_state import RequestSnapshotState


class FeedPlan(NamedTuple):
    """How the engine takes a submit's prompt and earlier outputs, counted from the first token."""

    num_prompt_tokens: int
    num_output_tokens: int
    """Restored as outputs, not as prompt: penalties, limits and grammars tell the two apart."""
    is_answer_wanted: bool
    """If not, the request's sampling settings give way to one greedy token."""


@dataclass(frozen=True)
class PreparedRequest:
    """A submit that has been checked, and is ready for the engine's thread."""

    request: EngineRequest
    state: RequestSnapshotState
    role: "AttemptRole"
    prefix_key: bytes
    """Of all tokens but the last: what a prefill offers."""
    arrival: AttemptArrival
    min_resumed_tokens: int = 0


@dataclass
class EngineAttempt:
    """One attempt of a router's request, from its submit to its last output."""

    session: RouterSession
    prepared: PreparedRequest
    trace: AttemptTrace
    max_fallback_tokens: int = 0
    """Of its pull, which the request's state forgets once it has ended."""
    has_answered: bool = False
    length_limit: int = 0
    """Once suspended: the length, prompt included, at which it would really have ended."""


class AttemptRole(Protocol):
    """`plan` runs on the intake thread, and touches no state. The rest runs on the engine's."""

    is_streaming: bool
    """Whether an output with only a token may skip `amend`, for the report's compact form."""

    def plan(self, num_prompt_tokens: int, num_output_tokens: int) -> FeedPlan: ...

    def start(self, attempt: EngineAttempt) -> Output | None:
        """Its last output, if it needs no computing. Otherwise it is now in the engine."""

    def suspend(self, attempt: EngineAttempt) -> bool:
        """True if it will end soon by itself. False if it has nothing to save: abort it."""

    def amend(self, attempt: EngineAttempt, output: Output) -> None:
        """Change an output of the engine into what the router should hear."""


class WorkerRoles(NamedTuple):
    prefill: AttemptRole
    decode: AttemptRole

    def of(self, submit: Submit) -> AttemptRole:
        return self.prefill if submit.export_lease_id else self.decode


LoadRoles = Callable[[InferenceEngine], WorkerRoles]
Prepare = Callable[[Submit], PreparedRequest]
"""Raises for anything that is the request's own fault."""
