"""The engine's thread: obey routers' commands, run a step, report."""

import contextlib
import logging
import queue
import time
from collections.abc import Callable, Sequence

from cluster_api.config import Config
from cluster_api.proto.generation_pb2 import Output
from cluster_api.proto.rollout_pb2 import RolloutRecord
from cluster_api.proto.worker_pb2 import Command, Hello, Step, Submit
from cluster_api.rollout import merge_records
from engine_host import metrics
from engine_host.attempts import EngineAttempts
from engine_host.drain import Drain
from engine_host.engine import InferenceEngine
from engine_host.prober import Prober
from engine_host.probes import canary_probe, measure_canary, to_canary, warm_up_rounds
from engine_host.reporter import HEARTBEAT_SECONDS, Reporter
from engine_host.roles import Prepare
from engine_host.session import RouterSession
from engine_host.suspects import RecentSteps
from engine_host.watchdog import Watchdog

logger = logging.getLogger(__name__)

# While requests only wait. A pull in this process wakes the loop; a rank in another cannot.
_POLL_SECONDS = 0.02
_RANK_POLL_SECONDS = 0.002
_LAST_WORD_SECONDS = 0.2  # for the gRPC thread to send a report before the process ends


class EngineHost:
    """Owns the engine's thread, the routers' sessions and the drain.

    Only `call`, `stop` and `is_draining` are for other threads. Commands run between steps, in the
    order of their arrival, and a session that closes leaves no attempt or lease behind.
    """

    def __init__(
        self,
        config: Config,
        engine: InferenceEngine,
        hello: Hello,
        prepare: Prepare,
        on_step: Callable[[Step], None],
    ) -> None:
        self._config, self._hello = config, hello
        self._engine, self._snapshots = engine, engine.snapshots
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._sessions: list[RouterSession] = []
        self.attempts = EngineAttempts(engine)
        self._prober = Prober(engine, self.attempts, prepare)
        self._reporter = Reporter(engine, hello, self._sessions, self._prober, on_step)
        self._watchdog = Watchdog(config.health.hang_seconds, self._reporter.say_busy)
        self._drain: Drain | None = None
        self._rollout = RolloutRecord(first_seen_at={hello.traits.get("weights", ""): time.time()})
        self._is_stopping = False
        self._num_idle_steps = 0
        self._recent_steps = RecentSteps()
        engine.add_observer(self._recent_steps)
        engine.add_work_listener(self._watchdog.on_work_elsewhere)
        engine.add_progress_listener(lambda: self.call(lambda: None))

    def call(self, action: Callable[[], None]) -> None:
        """Run `action` on the engine's thread, between two steps."""
        self._inbox.put(action)

    def stop(self) -> None:
        self._is_stopping = True

    @property
    def is_draining(self) -> bool:
        return self._drain is not None

    def warm_up(self) -> None:
        """Call before any session opens. It leaves nothing parked."""
        if self._config.health.warm_up:
            for submits in warm_up_rounds(self._hello, self._engine.is_cpu):
                self._run_round(submits)
            self._hello.first_canary.CopyFrom(measure_canary(self._canary, self._run_round))
        else:
            self._hello.first_canary.CopyFrom(to_canary(self._run_round([self._canary()])))
        while self._engine.has_work:
            self._advance()
        self._snapshots.evict_all()
        self._snapshots.take_changes()

    def run(self) -> None:
        """Returns after `stop`, or when a drain is over."""
        while not self._is_stopping:
            self._advance()
            if (outputs := self._prober.take_outputs()) is not None:
                for session in self._sessions:
                    session.report.canary.CopyFrom(to_canary(outputs, self._prober.ran_alone))
            if self._engine.group and self._engine.group.is_any_draining:
                self.drain()  # data-parallel ranks cannot run without each other
            if self._drain:
                self._tend_drain(self._drain)
            self._reporter.report(self.is_draining)

    def open(self, session: RouterSession) -> None:
        self._sessions.append(session)
        session.report.rollout.CopyFrom(self._rollout)

    def close(self, session: RouterSession) -> None:
        self._sessions.remove(session)
        for attempt_id in self.attempts.of_session(session):
            self.attempts.abort(attempt_id)
        for lease_id in session.lease_ids:
            self._snapshots.end_lease(lease_id)

    def drain(self) -> None:
        if self._drain is None:
            logger.info("draining")
            self._drain = Drain(time.monotonic() + self._config.health.drain_seconds)

    def obey(self, session: RouterSession, command: Command) -> None:
        match command.WhichOneof("kind"):
            case "abort":
                self.attempts.abort(command.abort)
            case "suspend":
                self.attempts.suspend(command.suspend)
            case "export":
                export, lease_id = command.export, command.export.lease_id
                session.lease_ids.add(lease_id)
                if not self._snapshots.offer_parked(lease_id, export.key, export.num_held_rows):
                    self._snapshots.refuse_offer(lease_id, "the snapshot was evicted")
            case "offer_earlier":
                wanted = command.offer_earlier
                self._snapshots.offers.offer_earlier(wanted.lease_id, wanted.num_held_rows)
            case "reload":
                self._snapshots.reload_ahead(command.reload)
            case "release":
                session.lease_ids.discard(command.release)
                self._snapshots.end_lease(command.release)
            case "renew":
                self._snapshots.renew_lease(command.renew, time.monotonic())
            case "offer":
                self._snapshots.add_peer_offer(command.offer)
            case "keep":
                if not self._snapshots.keep(command.keep.key, command.keep.num_tokens):
                    session.report.not_kept.append(command.keep.key)
            case "roll_call":
                for each in self._sessions:
                    if each is not session:
                        each.report.roll_calls.append(command.roll_call)
            case "rollout":
                if (merged := merge_records(self._rollout, command.rollout)) != self._rollout:
                    self._rollout = merged
                    for each in self._sessions:
                        each.report.rollout.CopyFrom(merged)
            case "resync":
                session.needs_hello = True
            case "purge":
                self._snapshots.purge()
            case "distrust":
                self._snapshots.distrust(command.distrust)
            case "set_role" if command.set_role in ("prefill", "decode"):
                logger.info("taking the role %s", command.set_role)
                self._hello.role = command.set_role
                for each in self._sessions:
                    each.needs_hello = True
            case "drain":
                self.drain()
            case "dismiss":
                session.is_dismissed = True
            case "canary" if not self._prober.is_running:
                self._prober.start([self._canary()])

    def _advance(self) -> None:
        self._watchdog.beat()
        if not self._engine.has_work:
            wait_seconds = 0 if self._prober.is_running else HEARTBEAT_SECONDS
        elif self._num_idle_steps < 2 + self._hello.pipeline_parallel_size:
            # A step that only collects a pull makes the next worth running, and a lone stream
            # has empty steps while its token passes through the stages.
            wait_seconds = 0
        else:
            is_alone = self._hello.tensor_parallel_size == self._hello.pipeline_parallel_size == 1
            wait_seconds = _POLL_SECONDS if is_alone else _RANK_POLL_SECONDS
        if self._obey_inbox(wait_seconds):
            self._num_idle_steps = 0
        metrics.EXPIRED_LEASES.inc(len(self._snapshots.expire_leases(time.monotonic())))
        self._collect_transfers()  # so that an attempt which gives up is not in this step
        if self._engine.has_work:
            self._step()
        self._collect_transfers()

    def _step(self) -> None:
        try:
            outputs, did_compute, nan_request_ids = self._engine.step()
        except Exception:
            self._name_suspects()
            raise
        has_progress = did_compute or outputs or self._engine.has_finished_pulls
        self._num_idle_steps = 0 if has_progress else self._num_idle_steps + 1
        self._collect_transfers()
        for request_id in nan_request_ids:
            logger.error("the logits of %s hold NaN", request_id)
            for session in self._sessions:
                session.report.fault = "its logits held NaN"
        for output in outputs:
            self.attempts.deliver(output)

    def _name_suspects(self) -> None:
        """A request that breaks a step nearly always does so before its first token there."""
        suspects = self._recent_steps.request_ids & self.attempts.unanswered()
        for session in self._sessions:
            session.name_suspects(suspects)
        time.sleep(_LAST_WORD_SECONDS)

    def _obey_inbox(self, wait_seconds: float) -> bool:
        actions = []
        with contextlib.suppress(queue.Empty):
            actions.append(self._inbox.get(block=wait_seconds > 0, timeout=wait_seconds))
            actions += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for action in actions:
            action()
        return bool(actions)

    def _collect_transfers(self) -> None:
        for result in self._snapshots.take_pull_results():
            self.attempts.deliver_pull(result)
        for wanted in self._snapshots.pulls.take_wanted_rows():
            self.attempts.deliver_wanted_rows(wanted)
        for offer in self._snapshots.take_offers():
            for session in self._sessions:
                if offer.lease_id in session.lease_ids:
                    session.report.offers.append(offer)

    def _tend_drain(self, drain: Drain) -> None:
        now = time.monotonic()
        if drain.is_overdue(now):
            for session in self._sessions:
                for attempt_id in self.attempts.of_session(session):
                    self.attempts.suspend(attempt_id)
        is_over = drain.is_over(now, self._sessions, self._snapshots.flush_to_pool())
        if group := self._engine.group:
            # It goes on stepping and reporting until every rank can leave at the same meeting.
            group.is_draining = True
            group.is_leaving |= is_over
            is_over = group.are_all_leaving
        if is_over:
            logger.info("drained")
            self.stop()

    def _canary(self) -> Submit:
        return canary_probe(self._hello, self._engine.max_logprobs)

    def _run_round(self, submits: Sequence[Submit]) -> list[Output]:
        self._prober.start(submits)
        while (outputs := self._prober.take_outputs()) is None:
            self._advance()
        return outputs
