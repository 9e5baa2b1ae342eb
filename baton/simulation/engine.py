"""A simulated worker: a real worker's step policy and reports, over modelled time and memory."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from baton.simulation.clock import SimulatedClock
from baton.simulation.hardware import Machine
from baton.simulation.job import Job
from baton.simulation.store import Store
from cluster_api.proto.worker_pb2 import Command, Hello, Report, Step
from engine_host.step_policy import PendingPrompt, StepInputs, StepPolicy
from router.workers.fleet import Fleet, WorkerHandle

# Steps that only decode are simulated in runs of at most this long, with one report for each.
_RUN_SECONDS = 1.0
# Or this long, while a prompt waits for its turn or another worker may want the device.
_SHORT_RUN_SECONDS = 0.05
_NUM_IDLE_REPORTS = 30


class SimulatedEngine:
    def __init__(
        self,
        hello: Hello,
        machine: Machine,
        policy: StepPolicy,
        clock: SimulatedClock,
        fleet: Fleet,
    ) -> None:
        self.machine, self._policy, self._clock, self._fleet = machine, policy, clock, fleet
        self.worker = WorkerHandle(hello.worker_id, hello, self._obey)
        state_bytes = machine.state_bytes // machine.num_ranks
        sizes = machine.row_bytes, state_bytes, machine.block_tokens
        self.store = Store(machine.capacity_bytes, *sizes)
        self.report = Report(hello=self.worker.hello)
        """What the next report carries."""
        self.slowdown, self.link_free_at = 1.0, 0.0
        self.same_device: Sequence[SimulatedEngine] = ()
        self.device_share = 0.0
        """Of the step in progress, the share in which its kernels want the device."""
        self._jobs: dict[Job, None] = {}
        self._later: list[tuple[int, Callable[[], None]]] = []
        self._prompts: dict[str, Job] = {}
        self._decoding: list[tuple[int, int, Job]] = []
        self._num_steps = self._num_context_tokens = self._epoch = 0
        self._numbers, self._is_stepping = count(), False
        self._run: tuple[float, Step] | None = None
        fleet.join(self.worker)
        self._send()

    def submit(self, job: Job) -> None:
        self._jobs[job] = None
        length = min(job.num_prompt_tokens + job.num_output_tokens, self.machine.context_tokens)
        job.pages = self.store.pages(job.keys, length)
        # vLLM schedules a step ahead, so a busy engine takes a newcomer one step late.
        self.after_steps(1, partial(self._prompts.__setitem__, str(next(self._numbers)), job))

    def start(self, job: Job, position: int) -> None:
        job.position, job.is_pulling = position, False
        if position in job.cuts:
            self.store.park(job.keys, position, job.cuts[position])

    def after_steps(self, count: int, action: Callable[[], None]) -> None:
        """After the step in progress and `count` more, or as soon as it has nothing to compute."""
        self._later.append((count, action))
        self.wake()

    def _obey(self, command: Command) -> None:
        key, length = command.keep.key, command.keep.num_tokens
        for job in self._jobs:
            if job.position < length <= job.num_prompt_tokens and job.keys.at(length) == key:
                job.cuts[length] = True
                return
        self.report.not_kept.append(key)
        self.wake()

    def wake(self) -> None:
        if self._run:
            (began_at, step), self._run = self._run, None
            num_steps = max(1, math.ceil((self._clock.now - began_at) / step.seconds))
            left = began_at + num_steps * step.seconds - self._clock.now
            self._after(left, partial(self._end_step, step, num_steps, {}))
        elif not self._is_stepping:
            self._is_stepping = True
            self._after(0.0, self._begin_step)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        """Replaces whatever this engine was going to do next."""
        epoch = self._epoch = self._epoch + 1
        self._clock.call_later(seconds, lambda: action() if epoch == self._epoch else None)

    def _describe(self, name: str, job: Job) -> PendingPrompt:
        """Memory is counted in blocks of one byte."""
        source = job.source
        return PendingPrompt(
            id=name,
            num_remaining_tokens=job.num_prompt_tokens - job.position,
            max_chunk_tokens=job.num_chunk_tokens,
            num_missing_blocks=0 if job.has_memory else self.store.running.count_missing(job.pages),
            priority=job.priority,
            has_memory=job.has_memory,
            is_pulling=job.is_pulling,
            num_unoffered_rows=source.num_prompt_tokens - source.position if source else 0,
            num_part_rows=source.num_step_tokens if source else 0,
        )

    def _plan(self) -> dict[str, int]:
        """The tokens that each prompt computes in this step. Those that start take their memory."""
        store, num_streams = self.store, len(self._decoding)
        num_running = num_streams + sum(job.has_memory for job in self._prompts.values())
        inputs = StepInputs(
            prompts=[self._describe(*each) for each in self._prompts.items()],
            max_tokens=max(1, self.machine.step_tokens - num_streams),
            num_streams=num_streams,
            num_free_blocks=store.capacity_bytes - store.running.num_bytes,
            num_free_slots=self.machine.max_running - num_running,
        )
        counts = {}
        for name, num_tokens in self._policy.plan(inputs).items():
            job = self._prompts[name]
            if not job.has_memory:
                job.has_memory = True
                store.reserve(job.pages)
                job.on_admit(job)
                store.trim()
            if not job.is_pulling:
                counts[name] = min(num_tokens, job.num_chunk_tokens)
        return counts

    def _do_what_is_due(self, is_idle: bool) -> None:
        while due := [action for count, action in self._later if is_idle or count <= 0]:
            self._later = [each for each in self._later if not is_idle and each[0] > 0]
            for action in due:
                action()

    def _begin_step(self) -> None:
        self._do_what_is_due(is_idle=False)
        counts = self._plan()
        while self._later and not (counts or self._decoding):
            self._do_what_is_due(is_idle=True)
            counts = self._plan()
        if not (counts or self._decoding):
            self._is_stepping, self.device_share = False, 0.0
            self._idle(_NUM_IDLE_REPORTS)
            return
        step = Step(num_decodes=len(self._decoding), num_decode_pairs=self._num_context_tokens)
        for name, num_tokens in counts.items():
            job = self._prompts[name]
            step.num_prefill_tokens += num_tokens
            step.num_prefill_pairs += num_tokens * (2 * job.position + num_tokens) // 2
            if num_tokens > 1:
                step.num_chunks += 1
                step.num_history_tokens += job.position
        self._time(step)
        num_steps = 1
        self._later = [(count - 1, action) for count, action in self._later]
        if not (counts or self._later):
            is_watchful = self.same_device or any(not j.is_pulling for j in self._prompts.values())
            seconds = _SHORT_RUN_SECONDS if is_watchful else _RUN_SECONDS
            until_an_end = self._decoding[0][0] - self._num_steps
            num_steps = min(until_an_end, math.ceil(seconds / step.seconds))
            self._run = self._clock.now, step
        self._after(num_steps * step.seconds, partial(self._end_step, step, num_steps, counts))

    def _time(self, step: Step) -> None:
        """Workers that want one device get equal slices. Others are taken to go on as they are."""
        kernels, launch = self.machine.time_step(step)
        taken = sum(other.device_share for other in self.same_device)
        share = max(1 - taken, 1 / (1 + sum(o.device_share > 0 for o in self.same_device)))
        self.device_share = kernels / max(kernels, launch)
        step.seconds = max(kernels / share, launch) * self.slowdown

    def _end_step(self, step: Step, num_steps: int, counts: dict[str, int]) -> None:
        self._run = None
        self._num_steps += num_steps
        self._num_context_tokens += num_steps * step.num_decodes
        calls = []
        for name, num_tokens in counts.items():
            job = self._prompts[name]
            if any(job.position <= rung < job.position + num_tokens for rung in job.rungs):
                self.store.park(job.keys, job.position, is_checkpoint=True)
            job.position, job.num_step_tokens = job.position + num_tokens, self.machine.step_tokens
            calls.append(job.on_step)
            if job.position in job.cuts:
                self.store.park(job.keys, job.position, job.cuts[job.position])
            if job.position == job.num_prompt_tokens:
                del self._prompts[name]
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
            for _ in range(num_steps):
                self._policy.observe(step)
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
