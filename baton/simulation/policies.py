"""Simpler routers, for comparison. They admit everything, and pull nothing before a prefill."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from itertools import count

from baton.simulation.engine import SimulatedEngine
from baton.simulation.keys import SpanKeys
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


class Baseline:
    """Has the dispatcher's methods. Every prompt goes to a prefill worker, if there is one."""

    def __init__(
        self, policy: Policy, prefill: Sequence[SimulatedEngine], decode: Sequence[SimulatedEngine]
    ) -> None:
        self._policy, self._prefill, self._decode = policy, prefill, decode
        self._turns = count()
        self._sessions: dict[str, int] = {}
        self._backlogs: Counter[str] = Counter()
        self._streams: Counter[str] = Counter()
        self._prefills: dict[Ticket, tuple[str, int]] = {}
        self._decodes: dict[Ticket, str] = {}

    def submit(self, ticket: Ticket, keys: SpanKeys) -> None:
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
        first, expected = (first, first.store.count_rows(keys, last)) if last else (decode, 0)
        self._prefills[ticket] = first.worker.id, len(keys) - expected
        self._decodes[ticket] = decode.worker.id
        self._backlogs[first.worker.id] += len(keys) - expected
        self._streams[decode.worker.id] += 1
        prefill = None if first is decode else first.worker.id
        ticket.on_plan(Plan(decode.worker.id, prefill, None, expected, self._policy))

    def on_prefilled(self, ticket: Ticket) -> None:
        if work := self._prefills.pop(ticket, None):
            self._backlogs[work[0]] -= work[1]

    def on_output(self, ticket: Ticket, output: Output) -> None:
        self.on_prefilled(ticket)

    def finish(self, ticket: Ticket) -> None:
        self._streams[self._decodes.pop(ticket)] -= 1

    def _by_rows(self, engines: Sequence[SimulatedEngine], keys: SpanKeys) -> SimulatedEngine:
        """Fewest tokens to compute, its own and those queued. A stream counts as a whole step."""

        def score(engine: SimulatedEngine) -> tuple[int, int]:
            name, rows = engine.worker.id, engine.store.count_rows(keys, max(1, len(keys) - 1))
            streams = self._streams[name] * engine.machine.step_tokens
            return self._backlogs[name] + streams - rows, engine.store.num_bytes

        return min(engines, key=score)
