"""Simpler routers, for comparison. They admit everything, and pull nothing before a prefill."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from itertools import count

from baton.simulation.keys import LiveKeys, SpanKeys
from baton.simulation.worker import SimulatedWorker
from cluster_api.proto.generation_pb2 import Output
from router.scheduling.ticket import Ticket
from router.scheduling.types import Plan


class Policy(StrEnum):
    BATON = "baton"
    ATTENTION_ONLY = "attention-only"
    """By cached rows and load, as if a prompt could resume wherever its rows are."""
    STICKY = "sticky"
    """Each session keeps to one prefill worker and one decode worker, handed out in turn."""
    ROUND_ROBIN = "round-robin"


class BaselineDispatcher:
    """Has the dispatcher's methods. Every prompt goes to a prefill worker, if there is one."""

    def __init__(
        self,
        policy: Policy,
        prefill: Sequence[SimulatedWorker],
        decode: Sequence[SimulatedWorker],
        live_keys: LiveKeys,
    ) -> None:
        self._policy, self._prefill, self._decode = policy, prefill, decode
        self._live_keys, self._turns = live_keys, count()
        self._sessions: dict[str, int] = {}
        self._backlogs: Counter[str] = Counter()
        self._streams: Counter[str] = Counter()
        self._prefills: dict[Ticket, tuple[str, int]] = {}
        self._decodes: dict[Ticket, str] = {}

    def submit(self, ticket: Ticket) -> None:
        keys = self._live_keys[ticket.request.request_id][0]
        last = len(keys) - 1
        if self._policy is Policy.ATTENTION_ONLY:
            first, decode = self._by_rows(self._prefill or self._decode, keys), None
            if self._prefill:
                decode = self._by_rows(self._decode, keys)
        else:
            number = next(self._turns)
            if self._policy is Policy.STICKY:
                number = self._sessions.setdefault(ticket.request.request_id, len(self._sessions))
            decode = self._decode[number % len(self._decode)]
            first = self._prefill[number % len(self._prefill)] if self._prefill else decode
        decode = decode or first
        first, expected = (first, _count_rows(first, keys)) if last else (decode, 0)
        self._prefills[ticket] = first.id, len(keys) - expected
        self._decodes[ticket] = decode.id
        self._backlogs[first.id] += len(keys) - expected
        self._streams[decode.id] += 1
        prefill = None if first is decode else first.id
        ticket.on_plan(Plan(decode.id, prefill, None, expected, self._policy))

    def on_prefilled(self, ticket: Ticket) -> None:
        if work := self._prefills.pop(ticket, None):
            self._backlogs[work[0]] -= work[1]

    def on_output(self, ticket: Ticket, output: Output) -> None:
        self.on_prefilled(ticket)

    def finish(self, ticket: Ticket) -> None:
        self._streams[self._decodes.pop(ticket)] -= 1

    def _by_rows(self, workers: Sequence[SimulatedWorker], keys: SpanKeys) -> SimulatedWorker:
        """Fewest tokens to compute, its own and those queued. A stream counts as a whole step."""

        def score(worker: SimulatedWorker) -> tuple[int, int]:
            name, rows = worker.id, _count_rows(worker, keys)
            streams = self._streams[name] * worker.machine.step_tokens
            return self._backlogs[
                name
            ] + streams - rows, worker.memory.used_bytes + worker.memory.parked_bytes

        return min(workers, key=score)


def _count_rows(worker: SimulatedWorker, keys: SpanKeys) -> int:
    return worker.memory.cache.match(keys, len(keys) - 1).num_rows
