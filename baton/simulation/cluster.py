"""A simulated cluster: the router's own code, over simulated workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from baton.bench.workload import WorkloadTurn
from baton.simulation.clock import SimulatedClock
from baton.simulation.hardware import Hardware, Machine
from baton.simulation.keys import KeyMaker, LiveKeys
from baton.simulation.policies import BaselineDispatcher, Policy
from baton.simulation.pool import SimulatedPool
from baton.simulation.results import SimulatedOutcome
from baton.simulation.worker import SimulatedWorker
from cluster_api.config import Config
from cluster_api.config.worker import DecodeConfig
from cluster_api.keys import PrefixKeys
from cluster_api.proto import generation_pb2 as pb
from cluster_api.tokens import Token, as_output
from decode_worker.policy import StreamFirstPolicy
from engine_host.step_policy import StepPolicy
from router.request.lifecycle import RequestLifecycle
from router.scheduling.dispatcher import Dispatcher, Ticket
from router.workers.fleet import Fleet


@dataclass(frozen=True)
class ClusterSetup:
    num_prefill: int
    num_decode: int
    pool_bytes: int = 0
    policy: Policy = Policy.BATON
    hardware: Hardware = field(default_factory=Hardware)
    config: Config = field(default_factory=Config)
    make_step_policy: Callable[[DecodeConfig], StepPolicy] = StreamFirstPolicy


class _SpanDispatcher(Dispatcher):
    """The real dispatcher, given each prompt's keys so that it hashes nothing."""

    def __init__(
        self, config: Config, fleet: Fleet, clock: SimulatedClock, live_keys: LiveKeys
    ) -> None:
        super().__init__(config, fleet, clock.time, clock.call_later)
        self._live_keys = live_keys

    def submit(self, ticket: Ticket, keys: PrefixKeys | None = None) -> None:
        super().submit(ticket, self._live_keys[ticket.request.request_id][0])


class SimulatedCluster:
    """Owns the clock, the router's side and the workers, which meet only in commands and reports.

    Each request is a real `RequestLifecycle`. Its tokens are zeros, and its keys come from spans.
    """

    def __init__(self, setup: ClusterSetup) -> None:
        self.setup, self.clock, self._fleet = setup, SimulatedClock(), Fleet()
        self._key_maker, self._live_keys = KeyMaker(), LiveKeys()
        hardware, is_baton = setup.hardware, setup.policy is Policy.BATON
        self._pool = SimulatedPool(setup.pool_bytes if is_baton else 0, hardware.decode)
        self._dispatcher: Dispatcher
        if is_baton:  # before the workers, whose first reports it must see
            self._dispatcher = _SpanDispatcher(
                setup.config, self._fleet, self.clock, self._live_keys
            )
        prefill = self._make_workers("prefill", hardware.prefill, setup.num_prefill)
        decode = self._make_workers("decode", hardware.decode, setup.num_decode)
        if not is_baton:
            baseline = BaselineDispatcher(setup.policy, prefill, decode, self._live_keys)
            self._dispatcher = cast(Dispatcher, baseline)
        self.workers = [*prefill, *decode]
        if hardware.shares_device:
            engines = [worker.engine for worker in self.workers]
            for engine in engines:
                engine.same_device = [each for each in engines if each is not engine]

    def _make_workers(self, role: str, machine: Machine, count: int) -> list[SimulatedWorker]:
        config, workers = self.setup.config, []
        device = "shared" if self.setup.hardware.shares_device else ""
        shared = self.clock, self._fleet, self._pool, self._live_keys
        for number in range(count):
            hello = machine.hello(f"{role}-{number}", role, device)
            hello.max_prefill_share = config.decode.prefill_share
            policy = self.setup.make_step_policy(config.decode)
            workers.append(SimulatedWorker(hello, machine, config, policy, *shared))
        return workers

    def send(
        self,
        turn: WorkloadTurn,
        request: pb.GenerateRequest,
        on_end: Callable[[SimulatedOutcome], None],
    ) -> SimulatedOutcome:
        """`request` has no prompt yet, and an id that is not in use. The outcome fills in later."""
        keys = self._key_maker.make(request.cache_salt, turn.prompt)
        self._live_keys[request.request_id] = keys, self._key_maker.extend(keys, [turn.answer])
        request.packed_token_ids = bytes(4 * turn.num_prompt_tokens)
        request.sampling.max_tokens = turn.num_output_tokens
        sizes = turn.num_prompt_tokens, turn.num_output_tokens
        outcome = SimulatedOutcome(request.tenant, self.clock.now, *sizes)
        emit = partial(self._record, outcome, on_end)
        RequestLifecycle(request, self._fleet, self._dispatcher, emit, clock=self.clock).start()
        return outcome

    def _record(
        self,
        outcome: SimulatedOutcome,
        on_end: Callable[[SimulatedOutcome], None],
        emitted: pb.Output | Token,
    ) -> None:
        """What the client sees."""
        output, now = as_output(emitted), self.clock.now
        seen_at = now + self.setup.hardware.frontend_seconds
        if output.HasField("placement"):
            outcome.placement = output.placement
        elif output.finish == pb.FINISH_ERROR:
            outcome.error, outcome.ended_at = output.error, now
        elif output.finish:
            outcome.ended_at = seen_at
        else:
            outcome.first_token_at = seen_at
            outcome.num_cached_tokens = output.reuse.num_cached_tokens
            outcome.moved_bytes = output.reuse.moved_bytes
        if output.finish:
            del self._live_keys[output.request_id]
            on_end(outcome)
