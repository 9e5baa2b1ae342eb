"""A simulated worker: continuous batching with chunked prefill, and the reports of a real one."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import mul

from baton.simulation.clock import Clock
from baton.simulation.hardware import Machine
from baton.simulation.keys import SpanKeys
from baton.simulation.store import Pages, Store
from cluster_api.proto.worker_pb2 import Command, Report, Step
from router.cost import amounts_of
from router.fleet import Fleet, Worker

_LEAST_SHARE_TOKENS = 256
# Steps that only decode are simulated in runs of at most this long, with one report for each.
_RUN_SECONDS = 1.0
_NUM_IDLE_REPORTS = 30


@dataclass(eq=False)
class Job:
    keys: SpanKeys
    """Of the prompt and the whole answer."""
    num_prompt_tokens: int
    """To compute: a prefill worker leaves out the last."""
    num_output_tokens: int
    cuts: dict[int, bool]
    """Where to keep a state, and whether that is a checkpoint."""
    on_admit: Callable[["Job"], None]
    """It has memory. Call `Engine.start` when whatever it pulls is there."""
    on_prefilled: Callable[[], None]
    on_end: Callable[[], None] = lambda: None
    position: int = 0
    pages: Pages = field(default_factory=list)


class Engine:
    def __init__(self, name: str, role: str, machine: Machine, clock: Clock, fleet: Fleet) -> None:
        self.machine, self._clock, self._fleet = machine, clock, fleet
        self.worker = Worker(name, machine.hello(name, role), self._obey)
        state_bytes = machine.state_bytes // machine.num_ranks
        sizes = machine.row_bytes, state_bytes, machine.block_tokens
        self.store = Store(machine.capacity_bytes, *sizes)
        self.report = Report(hello=self.worker.hello)
        """What the next report carries."""
        self.slowdown, self.link_free_at = 1.0, 0.0
        self._speed = machine.speed
        self._jobs: dict[Job, None] = {}
        self._waiting: deque[Job] = deque()
        self._later: list[tuple[int, Callable[[], None]]] = []
        self._prefilling: list[Job] = []
        self._decoding: list[tuple[int, int, Job]] = []
        self._num_steps = self._num_context_tokens = self._epoch = 0
        self._numbers, self._is_stepping = count(), False
        self._run: tuple[float, Step] | None = None
        fleet.join(self.worker)
        self._send()

    def submit(self, job: Job) -> None:
        self._jobs[job] = None
        self._waiting.append(job)
        self._wake()

    def start(self, job: Job, position: int) -> None:
        job.position = position
        if position in job.cuts:
            self.store.park(job.keys, position, job.cuts[position])
        # vLLM schedules a step ahead, so a busy engine takes a newcomer one step late.
        self.after_steps(1, partial(self._prefilling.append, job))

    def after_steps(self, count: int, action: Callable[[], None]) -> None:
        """After the step in progress and `count` more, or as soon as it has nothing to compute."""
        self._later.append((count, action))
        self._wake()

    def _obey(self, command: Command) -> None:
        key, length = command.keep.key, command.keep.num_tokens
        for job in self._jobs:
            if job.position < length <= job.num_prompt_tokens and job.keys.at(length) == key:
                job.cuts[length] = True
                return
        self.report.not_kept.append(key)
        self._wake()

    def _wake(self) -> None:
        if self._run:
            (began_at, step), self._run = self._run, None
            num_steps = max(1, math.ceil((self._clock.now - began_at) / step.seconds))
            left = began_at + num_steps * step.seconds - self._clock.now
            self._after(left, partial(self._end_step, step, num_steps, []))
        elif not self._is_stepping:
            self._is_stepping = True
            self._after(0.0, self._begin_step)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        """Replaces whatever this engine was going to do next."""
        epoch = self._epoch = self._epoch + 1
        self._clock.call_later(seconds, lambda: action() if epoch == self._epoch else None)

    def _admit(self) -> None:
        while self._waiting and len(self._jobs) - len(self._waiting) < self.machine.max_running:
            job = self._waiting[0]
            length = min(job.num_prompt_tokens + job.num_output_tokens, self.machine.context_tokens)
            job.pages = self.store.pages(job.keys, length)
            if not self.store.reserve(job.pages):
                return
            self._waiting.popleft().on_admit(job)
            self.store.trim()

    def _do_what_is_due(self) -> None:
        while self._later:
            is_idle = not (self._prefilling or self._decoding)
            due = [action for count, action in self._later if is_idle or count <= 0]
            if not due:
                return
            self._later = [each for each in self._later if not is_idle and each[0] > 0]
            for action in due:
                action()

    def _begin_step(self) -> None:
        self._admit()
        self._do_what_is_due()
        if not (self._prefilling or self._decoding):
            self._is_stepping = False
            self._idle(_NUM_IDLE_REPORTS)
            return
        step = Step(num_decodes=len(self._decoding), num_decode_pairs=self._num_context_tokens)
        budget, advanced = max(1, self.machine.step_tokens - len(self._decoding)), []
        share = max(_LEAST_SHARE_TOKENS, budget // max(1, len(self._prefilling)))
        for job in self._prefilling:
            end = min(job.position + min(share, budget), job.num_prompt_tokens)
            end = min((cut for cut in job.cuts if job.position < cut < end), default=end)
            step.num_prefill_tokens += end - job.position
            step.num_prefill_pairs += (end - job.position) * (end + job.position) // 2
            if end - job.position > 1:
                step.num_chunks += 1
                step.num_history_tokens += job.position
            budget, job.position = budget - (end - job.position), end
            advanced.append(job)
            if not budget:
                break
        step.seconds = sum(map(mul, self._speed, amounts_of(step))) * self.slowdown
        num_steps = 1
        self._later = [(count - 1, action) for count, action in self._later]
        if not (advanced or self._later):
            until_an_end = self._decoding[0][0] - self._num_steps
            num_steps = min(until_an_end, math.ceil(_RUN_SECONDS / step.seconds))
            self._run = self._clock.now, step
        self._after(num_steps * step.seconds, partial(self._end_step, step, num_steps, advanced))

    def _end_step(self, step: Step, num_steps: int, advanced: list[Job]) -> None:
        self._run = None
        self._num_steps += num_steps
        self._num_context_tokens += num_steps * step.num_decodes
        calls = []
        for job in advanced:
            if job.position in job.cuts:
                self.store.park(job.keys, job.position, job.cuts[job.position])
            if job.position == job.num_prompt_tokens:
                self._prefilling.remove(job)
                calls.append(job.on_prefilled)
                last_step = self._num_steps + max(0, job.num_output_tokens - 1)
                heapq.heappush(self._decoding, (last_step, next(self._numbers), job))
                self._num_context_tokens += job.position
        while self._decoding and self._decoding[0][0] <= self._num_steps:
            job = heapq.heappop(self._decoding)[2]
            length = job.position + max(0, job.num_output_tokens - 1)
            self._num_context_tokens -= length
            self.store.release(job.pages)
            self.store.park(job.keys, length)
            del self._jobs[job]
            calls.append(job.on_end)
        if step.num_prefill_tokens or step.num_decodes:
            self.report.step.CopyFrom(step)
        self._send()
        for call in calls:
            call()
        self._begin_step()

    def _idle(self, num_reports: int) -> None:
        if num_reports:
            self._after(_RUN_SECONDS, partial(self._idle, num_reports - 1))
        self._send()

    def _send(self) -> None:
        report, self.report, store = self.report, Report(), self.store
        evicted, stored = store.take_changes()
        report.evicted.extend(evicted)
        report.stored.extend(stored)
        report.load.capacity_bytes = store.capacity_bytes
        report.load.used_bytes = store.running.num_bytes
        report.load.parked_bytes = store.num_bytes - store.running.num_bytes
        self._fleet.on_report(self.worker, report)
