"""One request's state machine. It does no I/O: commands, outputs and timers go to callbacks.

    NEW --> WAITING --plan--> PREFILLING --> DECODING
             |  ^                 |             |
             v  |                 +------+------+
          BACKING_OFF                    '--> WAITING, if its decode worker is lost or lets it go

A plan without a prefill worker skips PREFILLING. Any state leads to ENDED: by the last token, an
error, a cancel, the deadline or a spent retry budget.

    data flows:  source --offer--> prefill --offers--> decode --outputs--> client

Source and prefill are both optional, and both only save time: if either fails, the next in line
gets an offer with an error. A prefill worker then computes the tokens itself. A decode worker does
so only if they are few, and otherwise gives the request up. Then, or if the decode worker fails,
the request is placed again with the tokens that it has produced. So it is if the first worker
declines it, having just evicted the snapshot that the plan starts from.
"""

import asyncio
from collections.abc import Callable, Set
from enum import Enum, auto
from typing import Protocol

from cluster_api.config.health import HealthConfig
from cluster_api.errors import error_output
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Command, Export, PullResult
from cluster_api.tokens import Token, as_output
from router.request.attempts import RequestAttempts
from router.request.failed_pulls import FailedPulls
from router.request.first_token import FirstTokenStats
from router.request.observer import LifecycleObserver, MoveReason
from router.request.retry_budget import RetryBudget
from router.request.trial import Trial
from router.scheduling.dispatcher import Dispatcher, Ticket
from router.scheduling.types import Plan
from router.workers.fleet import Fleet, WorkerHandle

_RETRY_SECONDS = 0.1
# For workers to join again, if it was only this router that lost its connections.
_REJOIN_SECONDS = 2.0
_TRANSIENT = (pb.Error.UNAVAILABLE, pb.Error.OVERLOADED)
_DEFAULTS, _NO_OBSERVER = HealthConfig(), LifecycleObserver()


class RequestState(Enum):
    NEW = auto()
    WAITING = auto()
    """The dispatcher has its ticket, and owes it a plan or a refusal."""
    BACKING_OFF = auto()
    """A timer will submit it again: it was refused, or awaits a worker's return or a trial."""
    PREFILLING = auto()
    """It has an attempt on a prefill worker, and one on the decode worker that pulls from it."""
    DECODING = auto()
    """Its only attempt is on its decode worker, which may still have the prompt to compute."""
    ENDED = auto()


class Timer(Protocol):
    def cancel(self) -> None: ...


class LoopClock(Protocol):
    """An event loop is one."""

    def time(self) -> float: ...
    def call_later(self, delay: float, callback: Callable[[], object], /) -> Timer: ...


class RequestLifecycle:
    """Takes one request from arrival to its last output, across any number of workers.

    Owns the request's ticket, attempts, retry budget and timers. Called only on the router's event
    loop: by the service, the dispatcher and the fleet.

    Every token is emitted once and in order, and is added to the request's `output_token_ids`, so
    that any worker can continue. It holds attempts and leases only in PREFILLING and DECODING.
    """

    def __init__(
        self,
        request: pb.GenerateRequest,
        fleet: Fleet,
        dispatcher: Dispatcher,
        emit: Callable[[pb.Output | Token], None],
        observer: LifecycleObserver = _NO_OBSERVER,
        config: HealthConfig = _DEFAULTS,
        clock: LoopClock | None = None,
        foreign_ids: Set[str] = frozenset(),
    ) -> None:
        """`emit` gets every output, of which exactly one, the last, has a finish."""
        self._request, self._fleet, self._dispatcher = request, fleet, dispatcher
        self._emit, self._observer, self._config = emit, observer, config
        self._clock: LoopClock = clock or asyncio.get_running_loop()
        self._ticket = Ticket(request, self._on_plan, self._on_refusal, foreign_ids=foreign_ids)
        self._attempts, self._budget = RequestAttempts(self, fleet), RetryBudget()
        self._first_token = FirstTokenStats(request, self._clock.time())
        self._failed_pulls, self._trial = FailedPulls(), Trial(fleet, self._ticket)
        self._renewal: Timer | None = None
        self._deadline: Timer | None = None
        self._retry: Timer | None = None
        self._retry_until = float("-inf")
        self._computing_since = 0.0
        self._request_id, self._suspended_id = request.request_id, ""
        self._steady_id: str | None = None
        """The attempt whose tokens need only be noted and passed on."""
        self._append_token = request.output_token_ids.append
        self.state = RequestState.NEW

    @property
    def has_ended(self) -> bool:
        return self.state is RequestState.ENDED

    @property
    def version(self) -> str | None:
        """The weights that it ran on, or was meant for."""
        return self._ticket.version

    def start(self) -> None:
        if seconds := self._request.timeout_seconds:
            message = f"the request did not end within {seconds:g} s"
            self._deadline = self._clock.call_later(
                seconds, lambda: self._fail(pb.Error.DEADLINE, message)
            )
        if self._request.output_token_ids:
            self._retry_until = self._clock.time() + self._config.failover_seconds
        self._submit()

    def cancel(self) -> None:
        if not self.has_ended:
            self._end(pb.Output(finish=pb.FINISH_CANCELLED))

    def _submit(self) -> None:
        if not self._trial.is_due or self._trial.prepare():
            self.state = RequestState.WAITING
            self._dispatcher.submit(self._ticket)
        elif self._clock.time() < self._retry_until:
            self._dispatcher.withdraw(self._ticket)
            self._back_off(_RETRY_SECONDS, self._submit)
        else:
            message = "a worker failed as this request began, and none was free to try it apart"
            self._fail(pb.Error.UNAVAILABLE, message)

    def _back_off(self, seconds: float, then: Callable[[], None]) -> None:
        self.state = RequestState.BACKING_OFF
        self._retry = self._clock.call_later(seconds, then)

    def _on_plan(self, plan: Plan) -> None:
        self.state = RequestState.PREFILLING if plan.prefill else RequestState.DECODING
        self._computing_since = self._clock.time()
        self._first_token.on_placed(self._computing_since)
        self._failed_pulls.on_plan(plan)
        self._attempts.submit_plan(plan, self._request, self._failed_pulls.may_give_up)
        self._schedule_renewal()
        placement = pb.Placement(
            prefill_worker=plan.prefill or plan.decode,
            decode_worker=plan.decode,
            reason=plan.reason,
            weights=self._ticket.weights or "",
            num_predicted_cached_tokens=plan.num_cached_tokens,
        )
        self._emit(pb.Output(request_id=self._request.request_id, placement=placement))

    def _schedule_renewal(self) -> None:
        """A lease ends with the attempt that pulls it, so it lasts while its receiver lives."""
        if self._renewal:
            self._renewal.cancel()
        seconds = self._attempts.renewal_seconds
        self._renewal = self._clock.call_later(seconds, self._renew) if seconds else None

    def _renew(self) -> None:
        self._attempts.renew_leases()
        self._schedule_renewal()

    def _on_refusal(self, error: pb.Error) -> None:
        """A new request can be told to come back later. One that has begun cannot, so it waits."""
        may_retry = error.code in _TRANSIENT and self._clock.time() < self._retry_until
        may_rejoin = self._fleet.seconds_since_loss < _REJOIN_SECONDS
        if may_retry or (may_rejoin and error.code == pb.Error.UNAVAILABLE):
            self._back_off(_RETRY_SECONDS, self._submit)
        else:
            self._end(pb.Output(finish=pb.FINISH_ERROR, error=error))

    def on_offer(self, offer: Offer) -> None:
        self._attempts.forward_offer(offer)

    def on_wanted_rows(self, wanted: Export) -> None:
        self._attempts.forward_wanted_rows(wanted)

    def on_pull(self, result: PullResult) -> None:
        attempts = self._attempts
        self._first_token.on_pull(result)
        self._observer.on_pull(attempts.workers[result.attempt_id].id, result)
        attempts.release(result.attempt_id)
        if result.is_given_up:
            attempts.forget(result.attempt_id)
            self._failed_pulls.on_given_up()
            self._move("pull_failed")
        elif result.attempt_id == attempts.decode_id and result.outcome != PullResult.PULLED:
            attempts.abort_all(keep=attempts.decode_id)
            if self.state is RequestState.PREFILLING:
                self._on_prefill_over()

    def on_declined(self, attempt_id: str) -> None:
        self._attempts.forget(attempt_id)
        self._failed_pulls.on_declined()
        self._move("evicted")

    def on_token(self, attempt_id: str, token_id: int) -> None:
        if attempt_id == self._steady_id:
            self._append_token(token_id)
            self._emit((self._request_id, token_id))
        else:
            self.on_output(as_output((attempt_id, token_id)))

    def on_output(self, output: pb.Output) -> None:
        if output.request_id != self._attempts.decode_id:
            self._on_prefill_output(output)
            return
        if self._steady_id == self._attempts.decode_id and not output.finish:
            self._request.output_token_ids.extend(output.token_ids)
            output.request_id = self._request_id
            self._emit(output)
            return
        if output.token_ids and self._budget.is_whole:
            self._steady_id = output.request_id
        if output.finish:
            self._attempts.forget(output.request_id)
        self._request.output_token_ids.extend(output.token_ids)
        self._budget.note_progress(self._clock.time())
        self._first_token.stamp(output)
        self._dispatcher.on_output(self._ticket, output)
        is_suspended = output.finish == pb.FINISH_SUSPENDED
        if output.finish and not is_suspended:
            self._end(output)
            return
        output.request_id, output.finish = self._request.request_id, pb.FINISH_NONE
        self._emit(output)
        if self._trial.is_due and output.token_ids:
            self._acquit()
        if is_suspended:
            self._move("drain")

    def _acquit(self) -> None:
        self._trial.is_due = False
        self._trial.release()
        if (worker := self._attempts.decode_worker) and worker.hello.role == "prefill":
            self.on_worker_draining(worker)

    def _on_prefill_output(self, output: pb.Output) -> None:
        if not output.finish:
            return
        self._attempts.forget(output.request_id)
        self._first_token.on_prefilled(output.reuse, self._clock.time())
        if output.finish in (pb.FINISH_ERROR, pb.FINISH_SUSPENDED):
            self._attempts.fail_lease(self._attempts.decode_id, "the prefill failed")
        self._on_prefill_over()

    def _on_prefill_over(self) -> None:
        self.state = RequestState.DECODING
        self._computing_since = self._clock.time()
        self._observer.on_prefilled()
        self._dispatcher.on_prefilled(self._ticket)

    def on_worker_draining(self, worker: WorkerHandle) -> None:
        """Called again and again. With nowhere to go, the answer goes on where it is."""
        decode_id = self._attempts.decode_id
        is_here = self._attempts.decode_worker is worker and self._suspended_id != decode_id
        if is_here and self._fleet.has_successor(worker):
            self._suspended_id = decode_id
            worker.send(Command(suspend=decode_id))

    def on_worker_lost(self, worker: WorkerHandle) -> None:
        was_computing = self._attempts.computing_worker is worker
        is_named = any(each in self._attempts.workers for each in worker.suspects)
        is_charged = was_computing and (is_named or not worker.suspects)
        # Named among others, it is not proven guilty before its trial.
        if is_named and len(worker.suspects) > 1 and not self._trial.is_due:
            self._budget = RetryBudget()
        self._trial.is_due |= is_named
        if is_charged:
            self._steady_id = None  # or `on_token` would never tell the budget of progress
            self._budget.refund(self._fleet.workers)
            self._budget.charge(worker, self._clock.time() - self._computing_since)
        is_stopped = is_named or (is_charged and self._budget.is_spent)
        if self._attempts.decode_worker is worker or is_stopped:
            lost: MoveReason = "unhealthy" if worker.fault else "worker_lost"
            self._move("drain" if worker.is_draining else lost)
        else:
            self._attempts.leave_worker(worker)
            if was_computing:
                self._on_prefill_over()

    def _move(self, reason: MoveReason) -> None:
        self._attempts.abort_all()
        self._trial.release()
        self._observer.on_move(reason)
        # A worker that gives a request up has survived it, so another pair is safe to try.
        is_given_up = reason in ("pull_failed", "evicted")
        self._ticket.is_suspect = not (self._budget.is_whole or is_given_up)
        self._ticket.avoided = self._failed_pulls.avoided
        self._retry_until = self._clock.time() + self._config.failover_seconds
        if self._budget.is_spent:
            self._back_off(_REJOIN_SECONDS, self._after_rejoin_wait)
        else:
            self._submit()

    def _after_rejoin_wait(self) -> None:
        self._budget.refund(self._fleet.workers)
        if self._budget.is_spent:
            self._fail(pb.Error.INTERNAL, "two workers failed while running this request")
        else:
            self._ticket.is_suspect = not self._budget.is_whole
            self._submit()

    def _fail(self, code: "pb.Error.Code.ValueType", message: str) -> None:
        self._end(error_output("", code, message))

    def _end(self, output: pb.Output) -> None:
        self.state, output.request_id = RequestState.ENDED, self._request.request_id
        for timer in filter(None, (self._deadline, self._retry, self._renewal)):
            timer.cancel()
        self._attempts.abort_all()
        self._trial.release()
        self._emit(output)
        self._dispatcher.finish(self._ticket)
