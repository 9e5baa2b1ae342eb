"""Trying a request apart from all others, after a step that it had just joined raised an error."""

from router.scheduling.ticket import Ticket
from router.workers.fleet import Fleet, WorkerHandle


class Trial:
    """Owns the fleet's one reservation, while it has it. Called only by its `RequestLifecycle`.

    The suspect gets a worker to itself: nothing new is placed on that worker's failure domain, its
    streams move away, and its prefills finish. The cluster's last worker is never risked.
    """

    def __init__(self, fleet: Fleet, ticket: Ticket) -> None:
        self._fleet, self._ticket = fleet, ticket
        self.is_due = False
        """From the crash until the request has given a token again."""

    @property
    def is_running(self) -> bool:
        """Whether it has its worker."""
        return bool(self._ticket.trial_id)

    def prepare(self) -> bool:
        """Call again and again, until the ticket may be submitted."""
        fleet = self._fleet
        if self._ticket.trial_id not in {worker.id for worker in fleet.serving()}:
            self.release()
            if fleet.reserved_ids or (chosen := self._choose()) is None:
                return False
            self._ticket.trial_id = chosen.id
            fleet.reserved_ids = {w.id for w in fleet.connected() if _domain(w) == _domain(chosen)}
        reserved = [fleet.workers[each] for each in fleet.reserved_ids & fleet.workers.keys()]
        for worker in reserved:
            for listener in list(worker.attempts.values()):
                listener.on_worker_draining(worker)
        return not any(worker.attempts or worker.leases for worker in reserved)

    def release(self) -> None:
        if self.is_running:
            self._ticket.trial_id, self._fleet.reserved_ids = "", set()

    def _choose(self) -> WorkerHandle | None:
        """A prefill worker if there is one: it has no streams, and its loss costs only time."""
        ticket, request = self._ticket, self._ticket.request
        num_tokens = len(request.packed_token_ids) // 4 + len(request.output_token_ids)
        serving = [w for w in self._fleet.serving() if w.id not in ticket.foreign_ids]
        if len(set(map(_domain, serving))) < 2:
            return None
        return min(
            (worker for worker in serving if not 0 < worker.hello.max_tokens <= num_tokens),
            key=lambda worker: (
                worker.hello.traits.get("weights", "") != ticket.weights,
                worker.hello.role != "prefill",
                len(worker.attempts),
            ),
            default=None,
        )


def _domain(worker: WorkerHandle) -> str:
    return worker.hello.failure_domain or worker.id
