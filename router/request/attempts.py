"""What one request holds on workers: its attempts and its leases."""

import secrets

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Command, Export, Pull, Submit
from router.scheduling.types import Plan
from router.workers.fleet import AttemptListener, Fleet, WorkerHandle


class RequestAttempts:
    """Owns one request's attempts and leases, and sends the commands that start and end them.

    Called only by its listener. Each attempt or lease here is also in its worker's
    `attempts` or `leases`, and leaves both at once. No lease outlives the attempt that pulls it.
    """

    def __init__(self, listener: AttemptListener, fleet: Fleet, is_probe: bool = False) -> None:
        self._listener, self._fleet, self._is_probe = listener, fleet, is_probe
        self.workers: dict[str, WorkerHandle] = {}
        """By attempt id, in the order of submission."""
        self.leases: dict[str, WorkerHandle] = {}
        """By the id of the attempt that pulls; the worker is the one that offers."""
        self.decode_id = ""

    @property
    def decode_worker(self) -> WorkerHandle | None:
        return self.workers.get(self.decode_id)

    @property
    def computing_worker(self) -> WorkerHandle | None:
        """The prefill worker until its attempt ends, then the decode worker."""
        return next(iter(self.workers.values()), None)

    def submit_plan(self, plan: Plan, request: pb.GenerateRequest, may_give_up: bool) -> None:
        """With `may_give_up`, the decode worker computes at most one step for a failed pull.

        And the first worker declines if it has lost a snapshot that another holder has.
        """
        workers, self.decode_id = self._fleet.workers, _new_id()
        max_fallback_tokens = workers[plan.decode].hello.max_step_tokens if may_give_up else 0
        first = Submit(attempt_id=_new_id() if plan.prefill else self.decode_id, request=request)
        first.min_resumed_tokens = plan.min_resumed_tokens if may_give_up else 0
        if plan.source:
            first.pull.num_tokens = plan.source.snapshot.num_tokens
            first.pull.source = pb.Reuse.POOL if plan.source.is_pool else pb.Reuse.PEER
        if plan.source and not plan.source.is_pool:
            export = Export(lease_id=first.attempt_id, key=plan.source.snapshot.key)
            export.num_held_rows = plan.num_first_rows
            self._lease(first.attempt_id, workers[plan.source.holder]).send(Command(export=export))
        if plan.prefill:
            first.export_lease_id, first.num_held_rows = self.decode_id, plan.num_decode_rows
            self._submit(first, self._lease(self.decode_id, workers[plan.prefill]))
            # Sent now, so that the decode worker reserves memory and pulls rows as they come.
            num_tokens = len(request.packed_token_ids) // 4 + len(request.output_token_ids)
            pull = Pull(num_tokens=num_tokens - 1, source=pb.Reuse.PEER)
            pull.max_fallback_tokens = max_fallback_tokens
            second = Submit(attempt_id=self.decode_id, request=request, pull=pull)
            self._submit(second, workers[plan.decode])
        else:
            if plan.source:
                first.pull.max_fallback_tokens = max_fallback_tokens
            self._submit(first, workers[plan.decode])

    def forward_offer(self, offer: Offer) -> None:
        if puller := self.workers.get(offer.lease_id):
            puller.send(Command(offer=offer))

    def forward_wanted_rows(self, wanted: Export) -> None:
        """A lease that is gone has failed its pull already."""
        if source := self.leases.get(wanted.lease_id):
            source.send(Command(offer_earlier=wanted))

    def forget(self, attempt_id: str) -> None:
        """For an attempt that has ended by itself."""
        del self.workers.pop(attempt_id).attempts[attempt_id]
        self.release(attempt_id)

    def abort(self, attempt_id: str) -> None:
        self.workers[attempt_id].send(Command(abort=attempt_id))
        self.forget(attempt_id)

    def release(self, lease_id: str) -> None:
        if worker := self.leases.pop(lease_id, None):
            del worker.leases[lease_id]
            worker.send(Command(release=lease_id))

    @property
    def renewal_seconds(self) -> float:
        """How soon its leases need renewing, or 0 if they never do."""
        return min((each.hello.lease_seconds for each in self.leases.values()), default=0.0) / 3

    def renew_leases(self) -> None:
        """Not between two workers that only wait: each may need the memory that the other pins."""
        for lease_id, source in self.leases.items():
            if not (_only_waits(source) and _only_waits(self.workers[lease_id])):
                source.send(Command(renew=lease_id))

    def fail_lease(self, lease_id: str, reason: str) -> None:
        """Its pull fails."""
        self.release(lease_id)
        self.forward_offer(Offer(lease_id=lease_id, error=reason))

    def leave_worker(self, worker: WorkerHandle) -> None:
        for attempt_id in [i for i, each in self.workers.items() if each is worker]:
            self.abort(attempt_id)
        for lease_id in [i for i, each in self.leases.items() if each is worker]:
            self.fail_lease(lease_id, "the source was lost")

    def abort_all(self, keep: str = "") -> None:
        for attempt_id in [i for i in self.workers if i != keep]:
            self.abort(attempt_id)
        for lease_id in list(self.leases):
            self.release(lease_id)

    def _submit(self, submit: Submit, worker: WorkerHandle) -> None:
        self.workers[submit.attempt_id] = worker
        worker.attempts[submit.attempt_id] = self._listener
        submit.is_probe = self._is_probe
        worker.send(Command(submit=submit))

    def _lease(self, lease_id: str, worker: WorkerHandle) -> WorkerHandle:
        self.leases[lease_id], worker.leases[lease_id] = worker, self._listener
        return worker


def _only_waits(worker: WorkerHandle) -> bool:
    return worker.load.num_waiting > 0 and worker.load.num_running == 0


def _new_id() -> str:
    return secrets.token_hex(8)
