"""The engine's thread: obey routers' commands, run a step, report."""

import contextlib
import logging
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Command, Hello, Load, PullResult
from engine_host import metrics
from engine_host.engine import Engine
from engine_host.outputs import to_output
from engine_host.requests import Prepared
from engine_host.session import RouterSession
from engine_host.status import measure_load
from engine_host.steps import StepMeter
from kv_transfer.rank import Rank
from kv_transfer.turn import Turn

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25
# While requests only wait. A pull in this process wakes the loop; a rank in another cannot.
_POLL_SECONDS = 0.02
_RANK_POLL_SECONDS = 0.002


@dataclass
class _Attempt:
    session: RouterSession
    turn: Turn
    is_prefill: bool
    has_answered: bool = False
    length_limit: int = 0
    """Once suspended: the length, prompt included, at which it would really have ended."""


class Host:
    """Only `call` and `stop` are for other threads."""

    def __init__(self, engine: Engine, hello: Hello) -> None:
        self._engine, self._scheduler, self._hello = engine, engine.scheduler, hello
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._sessions: list[RouterSession] = []
        self._attempts: dict[str, _Attempt] = {}
        self._meter = StepMeter(engine.scheduler)
        self._load = Load()
        self._reported_at = 0.0
        self._is_stopping = False
        self._scheduler.pool.writer = hello.worker_id
        metrics.watch_load(self._load)
        Rank.on_progress = lambda: self.call(lambda: None)
        if engine.group:
            engine.group.listen(Rank.on_progress)

    def call(self, action: Callable[[], None]) -> None:
        """Run `action` on the engine's thread, between two steps."""
        self._inbox.put(action)

    def stop(self) -> None:
        self._is_stopping = True

    def run(self) -> None:
        poll_seconds = (
            _POLL_SECONDS if self._hello.tensor_parallel_size == 1 else _RANK_POLL_SECONDS
        )
        num_idle_steps = 0
        while not self._is_stopping:
            wait_seconds = poll_seconds if self._engine.has_work else _HEARTBEAT_SECONDS
            # A step that only collects a finished pull makes the next one worth running.
            is_busy = self._engine.has_work and num_idle_steps < 3
            if self._obey_inbox(0 if is_busy else wait_seconds):
                num_idle_steps = 0
            metrics.EXPIRED_LEASES.inc(len(self._scheduler.exports.expire(time.monotonic())))
            if self._engine.has_work:
                outputs, did_compute = self._engine.step()
                has_progress = did_compute or outputs or self._scheduler.finished_recving_kv_req_ids
                num_idle_steps = 0 if has_progress else num_idle_steps + 1
                self._collect_transfers()
                for output in outputs:
                    self._deliver(to_output(output))
            self._collect_transfers()
            self._report()

    def open(self, session: RouterSession) -> None:
        self._sessions.append(session)

    def close(self, session: RouterSession) -> None:
        self._sessions.remove(session)
        for attempt_id in [
            i for i, attempt in self._attempts.items() if attempt.session is session
        ]:
            self._abort(attempt_id)
        for lease_id in session.lease_ids:
            self._scheduler.end_lease(lease_id)

    def submit(self, session: RouterSession, prepared: Prepared) -> None:
        request, turn = prepared.request, prepared.turn
        self._attempts[request.request_id] = _Attempt(session, turn, bool(turn.export_lease_id))
        if turn.export_lease_id:
            session.lease_ids.add(turn.export_lease_id)
            if self._scheduler.export(turn.export_lease_id, prepared.prefix_key):
                if turn.pull is not None:
                    session.report.pulls.add(
                        attempt_id=request.request_id, outcome=PullResult.UNNEEDED
                    )
                turn.reuse = pb.Reuse(num_cached_tokens=request.num_tokens, source=pb.Reuse.LOCAL)
                self._deliver(pb.Output(request_id=request.request_id, finish=pb.FINISH_LENGTH))
                return
        self._scheduler.add_turn(request, turn)
        self._engine.core.add_request(request)

    def obey(self, session: RouterSession, command: Command) -> None:
        match command.WhichOneof("kind"):
            case "abort":
                self._abort(command.abort)
            case "suspend":
                self._suspend(command.suspend)
            case "export":
                session.lease_ids.add(command.export.lease_id)
                if not self._scheduler.export(command.export.lease_id, command.export.key):
                    self._scheduler.exports.refuse(
                        command.export.lease_id, "the snapshot was evicted"
                    )
            case "release":
                session.lease_ids.discard(command.release)
                self._scheduler.end_lease(command.release)
            case "offer":
                self._scheduler.imports.add_offer(command.offer)
            case "resync":
                session.needs_hello = True
            case "purge":
                for snapshot in list(self._scheduler.cache):
                    self._scheduler.cache.evict(snapshot)
                self._scheduler.pool.purge()
            case "distrust":
                self._scheduler.pool.distrust(command.distrust)

    def _obey_inbox(self, wait_seconds: float) -> bool:
        actions = []
        with contextlib.suppress(queue.Empty):
            actions.append(self._inbox.get(block=wait_seconds > 0, timeout=wait_seconds))
            actions += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for action in actions:
            action()
        return bool(actions)

    def _abort(self, attempt_id: str) -> None:
        if self._attempts.pop(attempt_id, None):
            self._engine.core.abort_requests([attempt_id])

    def _suspend(self, attempt_id: str) -> None:
        attempt, request = self._attempts.get(attempt_id), self._scheduler.requests.get(attempt_id)
        if attempt is None or request is None or attempt.length_limit:
            return
        if attempt.is_prefill or not request.num_computed_tokens or not attempt.has_answered:
            self._engine.core.abort_requests([attempt_id])
            self._deliver(pb.Output(request_id=attempt_id, finish=pb.FINISH_SUSPENDED))
        else:
            # Ending by length leaves the last token unfed, which is the state a successor needs.
            limit = request.num_prompt_tokens + request.max_tokens
            attempt.length_limit = min(limit, self._hello.max_tokens)
            request.max_tokens = min(request.max_tokens, request.num_output_tokens + 1)

    def _deliver(self, output: pb.Output) -> None:
        attempt = self._attempts.get(output.request_id)
        if attempt is None:
            return
        if not attempt.has_answered and output.finish != pb.FINISH_SUSPENDED:
            attempt.has_answered = True
            output.reuse.CopyFrom(attempt.turn.reuse)
            metrics.record_reuse(output.reuse)
        if attempt.is_prefill:
            del output.token_ids[:]
        if output.finish == pb.FINISH_LENGTH and len(attempt.turn.keys) < attempt.length_limit:
            output.finish = pb.FINISH_SUSPENDED
        if output.finish:
            del self._attempts[output.request_id]
        attempt.session.report.outputs.append(output)

    def _collect_transfers(self) -> None:
        for result in self._scheduler.imports.take_results():
            metrics.record_pull(result)
            if attempt := self._attempts.get(result.attempt_id):
                attempt.session.report.pulls.append(result)
                if result.error:
                    logger.warning("pull for %s failed: %r", result.attempt_id, result.error)
        for offer in self._scheduler.exports.take_offers():
            for session in self._sessions:
                if offer.lease_id in session.lease_ids:
                    session.report.offers.append(offer)

    def _report(self) -> None:
        evicted, stored = self._scheduler.cache.take_changes()
        directory = self._scheduler.pool.directory
        unpooled, pooled = directory.take_changes()
        metrics.EVICTIONS.inc(len(evicted))
        step, now = self._meter.take(), time.monotonic()
        if step:
            metrics.record_step(step)
        load = measure_load(self._engine)
        is_due = load != self._load or now - self._reported_at >= _HEARTBEAT_SECONDS
        if is_due:
            self._load.CopyFrom(load)
            self._reported_at = now
        for session in self._sessions:
            report = session.report
            if session.needs_hello:
                session.needs_hello = False
                report.hello.CopyFrom(self._hello)
                report.stored.extend(snapshot.info() for snapshot in self._scheduler.cache)
                report.pooled.extend(directory.infos())
            else:
                report.evicted.extend(evicted)
                report.stored.extend(snapshot.info() for snapshot in stored)
                report.pooled.extend(pooled)
            report.unpooled.extend(unpooled)
            if step:
                report.step.CopyFrom(step)
            if is_due or report.ListFields():
                report.load.CopyFrom(load)
                session.flush()
