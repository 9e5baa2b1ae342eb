"""A simulated cluster, and the life of a request in it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from baton.bench.workload import WorkloadTurn
from baton.simulation.clock import SimulatedClock
from baton.simulation.engine import SimulatedEngine
from baton.simulation.hardware import Hardware, Machine
from baton.simulation.job import Job
from baton.simulation.keys import KeyMaker
from baton.simulation.policies import Baseline, Policy
from baton.simulation.results import SimulatedOutcome
from baton.simulation.store import Store
from cluster_api.config import Config
from cluster_api.config.worker import DecodeConfig
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import PullResult
from decode_worker.policy import StreamFirstPolicy
from engine_host.step_policy import StepPolicy
from kv_transfer.scheduler.retention import Reason, plan_cuts, plan_rungs
from router.scheduling.dispatcher import Dispatcher, Ticket
from router.scheduling.types import Plan
from router.workers.fleet import Fleet

_FIRST_OUTPUT = pb.Output(token_ids=[0])


@dataclass(frozen=True)
class ClusterSetup:
    num_prefill: int
    num_decode: int
    pool_bytes: int = 0
    policy: Policy = Policy.BATON
    hardware: Hardware = field(default_factory=Hardware)
    config: Config = field(default_factory=Config)
    make_step_policy: Callable[[DecodeConfig], StepPolicy] = StreamFirstPolicy


class SimulatedCluster:
    def __init__(self, setup: ClusterSetup) -> None:
        self.setup, self.clock, self.fleet, self.key_maker = (
            setup,
            SimulatedClock(),
            Fleet(),
            KeyMaker(),
        )
        clock, hardware = self.clock, setup.hardware
        self.router: Dispatcher | Baseline
        if setup.policy is Policy.BATON:
            self.router = Dispatcher(setup.config, self.fleet, lambda: clock.now, clock.call_later)
        self.prefill, self.decode = (
            [self._make_engine(f"{role}-{i}", role, machine) for i in range(count)]
            for role, machine, count in (
                ("prefill", hardware.prefill, setup.num_prefill),
                ("decode", hardware.decode, setup.num_decode),
            )
        )
        if setup.policy is not Policy.BATON:
            self.router = Baseline(setup.policy, self.prefill, self.decode)
        self.engines = {engine.worker.id: engine for engine in (*self.prefill, *self.decode)}
        if hardware.shares_device:
            for engine in self.engines.values():
                engine.same_device = [each for each in self.engines.values() if each is not engine]
        sizes = hardware.decode.row_bytes, hardware.decode.state_bytes, hardware.decode.block_tokens
        self.pool = Store(setup.pool_bytes, *sizes)

    def _make_engine(self, name: str, role: str, machine: Machine) -> SimulatedEngine:
        setup = self.setup
        hello = machine.hello(name, role, "shared" if setup.hardware.shares_device else "")
        hello.max_prefill_share = setup.config.decode.prefill_share
        policy = setup.make_step_policy(setup.config.decode)
        return SimulatedEngine(hello, machine, policy, self.clock, self.fleet)

    def send(
        self,
        turn: WorkloadTurn,
        request: pb.GenerateRequest,
        on_end: Callable[[SimulatedOutcome], None],
    ) -> SimulatedOutcome:
        """`request` has everything but the prompt. The outcome fills in as time passes."""
        life = _Life(self, turn, request, on_end)
        self.router.submit(life.ticket, life.prompt_keys)
        return life.outcome


class _Life:
    def __init__(
        self,
        cluster: SimulatedCluster,
        turn: WorkloadTurn,
        request: pb.GenerateRequest,
        on_end: Callable[[SimulatedOutcome], None],
    ) -> None:
        self._cluster, self._clock, self._on_end = cluster, cluster.clock, on_end
        self._last = turn.num_prompt_tokens - 1
        self.prompt_keys = cluster.key_maker.make(request.cache_salt, turn.prompt)
        self._keys = cluster.key_maker.extend(self.prompt_keys, [turn.answer])
        request.sampling.max_tokens = turn.num_output_tokens
        self.ticket = Ticket(request, self._on_plan, self._on_refusal)
        sizes = turn.num_prompt_tokens, turn.num_output_tokens
        self.outcome = SimulatedOutcome(request.tenant, self._clock.now, *sizes)
        self._reserved: tuple[Job, float] | None = None
        self._is_prefilled = self._is_leased = False

    def _on_refusal(self, error: pb.Error) -> None:
        self.outcome.error, self.outcome.ended_at = error, self._clock.now
        self._on_end(self.outcome)

    def _on_plan(self, plan: Plan) -> None:
        self._plan = self.outcome.plan = plan
        engines, last = self._cluster.engines, self._last
        self._first, self._decode = engines[plan.prefill or plan.decode], engines[plan.decode]
        cuts = self._plan_cuts()
        sizes = last + 1, self.outcome.num_output_tokens
        first = answer = Job(self._keys, *sizes, cuts, self._begin, self._on_token, self._finish)
        if plan.prefill:
            first = Job(self._keys, last, 0, dict(cuts), self._begin, self._on_prefilled)
            first.on_step, answer.on_admit = self._decode.wake, self._on_reserved
            answer.source, answer.position, answer.is_pulling = first, last, True
        if self._first.machine.is_gpu:
            first.rungs = plan_rungs(last + 1, self._ladder_min_tokens)
        own = self._count_resumable(self._first)
        first.position = max(own, plan.source.snapshot.num_tokens if plan.source else 0)
        first.is_pulling = first.position > own
        if plan.source and not plan.source.is_pool:
            # A peer leases its snapshot at once, so it is still there when the pull begins.
            self._is_leased = plan.source.snapshot.key in engines[plan.source.holder].store
        first.priority = answer.priority = self.ticket.request.priority
        self._first.submit(first)
        if plan.prefill:
            self._decode.submit(answer)

    @property
    def _ladder_min_tokens(self) -> int:
        given = self._cluster.setup.config.retention.ladder_min_tokens
        return self._first.machine.ladder_min_tokens if given is None else given

    def _plan_cuts(self) -> dict[int, bool]:
        interval = self._cluster.setup.config.retention.interval_tokens
        ladder = 0 if self._first.machine.is_gpu else self._ladder_min_tokens
        cuts = plan_cuts(self._last + 1, self.ticket.request.checkpoints, interval, ladder)
        return {position: why is not Reason.PROMPT_END for position, why in cuts.items()}

    def _begin(self, job: Job) -> None:
        """On the worker that computes."""
        engine, source = self._first, self._plan.source
        start, pull = self._count_resumable(engine), None
        if source and source.snapshot.num_tokens > start:
            cluster, (length, key) = self._cluster, source.snapshot
            holder = cluster.pool if source.is_pool else cluster.engines[source.holder].store
            if self._is_leased or key in holder:
                holder.resume(self._keys, length)
                start, pull = length, self._pull(engine, length, source.is_pool)
            elif source.is_pool:
                engine.report.unpooled.append(key)
        engine.store.resume(self._keys, start)
        self.outcome.num_cached_tokens = start
        job.is_pulling = pull is not None
        if source is None or pull is None:
            engine.start(job, start)
        elif source.is_pool:
            self._start_after_pull(engine, job, start, pull)
        else:
            # The holder computes an offer's checksums with its next step.
            then = partial(self._start_after_pull, engine, job, start, pull)
            self._cluster.engines[source.holder].after_steps(1, then)

    def _start_after_pull(
        self, engine: SimulatedEngine, job: Job, position: int, seconds: float
    ) -> None:
        """A pull's order travels with one step, and its result with another."""
        start = partial(engine.start, job, position)
        self._clock.call_later(seconds, lambda: engine.after_steps(2, start))

    def _count_resumable(self, engine: SimulatedEngine) -> int:
        if engine.machine.state_bytes or not self._last:
            return engine.store.count_resumable(self._keys, self._last)
        return engine.store.count_rows(self._keys, self._last)

    def _pull(
        self, engine: SimulatedEngine, length: int, is_pool: bool, head_start: float = 0.0
    ) -> float:
        """Seconds until it has the snapshot. An engine's pulls share one link."""
        machine, now = engine.machine, self._clock.now
        num_rows = length - engine.store.count_rows(self._keys, length)
        num_bytes, link = machine.state_bytes + num_rows * machine.row_bytes, machine.link(is_pool)
        self.outcome.moved_bytes += num_bytes
        source = pb.Reuse.POOL if is_pool else pb.Reuse.PEER
        seconds = link.seconds(num_bytes)
        engine.report.pulls.add(
            outcome=PullResult.PULLED, source=source, moved_bytes=num_bytes, seconds=seconds
        )
        early_bytes = max(0, num_rows - self._first.machine.step_tokens) * machine.row_bytes
        left = num_bytes * link.byte - min(head_start, early_bytes * link.byte)
        engine.link_free_at = max(now, engine.link_free_at) + left
        return engine.link_free_at + link.pull - now

    def _on_reserved(self, job: Job) -> None:
        self._reserved = job, self._clock.now
        self._decode.store.resume(self._keys, self._count_resumable(self._decode))
        self._hand_over()

    def _on_prefilled(self) -> None:
        self._is_prefilled = True
        self._cluster.router.on_prefilled(self.ticket)
        self._hand_over()

    def _hand_over(self) -> None:
        if self._reserved and self._is_prefilled:
            job, reserved_at = self._reserved
            seconds = self._pull(self._decode, self._last, False, self._clock.now - reserved_at)
            self._start_after_pull(self._decode, job, self._last, seconds)

    def _on_token(self) -> None:
        self.outcome.first_token_at = (
            self._clock.now + self._cluster.setup.hardware.frontend_seconds
        )
        self._cluster.router.on_output(self.ticket, _FIRST_OUTPUT)

    def _finish(self) -> None:
        cluster, outcome = self._cluster, self.outcome
        outcome.ended_at = self._clock.now + cluster.setup.hardware.frontend_seconds
        if cluster.pool.capacity_bytes and cluster.setup.policy is Policy.BATON:
            self._write_to_pool()
        self.ticket.request.output_token_ids.extend([0] * outcome.num_output_tokens)
        cluster.router.finish(self.ticket)
        self._on_end(outcome)

    def _write_to_pool(self) -> None:
        pool = self._cluster.pool
        pool.resume(self._keys, pool.count_resumable(self._keys, self._last))
        for length in self.ticket.request.checkpoints:
            pool.park(self._keys, length, is_checkpoint=True)
        pool.park(self._keys, self._last)
        pool.park(self._keys, len(self._keys) - 1)
        self._decode.report.pooled.extend(pool.take_changes()[1])  # evictions go unannounced
