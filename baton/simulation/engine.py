"""A simulated engine: a real worker's step policy, over modelled time and memory."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Protocol

from baton.simulation.clock import SimulatedClock, SimulatedTimer
from baton.simulation.hardware import Machine
from baton.simulation.job import Job
from baton.simulation.memory import SimulatedMemory
from cluster_api.proto.worker_pb2 import Step
from cluster_api.state_writes import ANY_STATES, FLASH_KDA_STATES, WriteAbility
from engine_host.step_policy import PendingPrompt, StepInputs, StepPolicy
from kv_transfer.scheduler.retention import Reason

# Steps that only decode are simulated in runs of at most this long, with one report for each.
_RUN_SECONDS = 1.0
# Or this long, while a prompt waits for its turn or another worker may want the device.
_SHORT_RUN_SECONDS = 0.05
_NUM_IDLE_REPORTS = 30


class JobListener(Protocol):
    def on_admit(self, job: Job) -> None:
        """Reserve its memory, and start it or its pull."""

    def on_chunk(self, job: Job) -> None:
        """A step has moved its position on."""

    def on_end(self, job: Job) -> None: ...
    def park(self, job: Job, num_tokens: int, reason: Reason) -> None: ...
    def make_room(self) -> None: ...
    def send_offers(self) -> None: ...
    def send_report(self, step: Step | None = None) -> None: ...


class SimulatedEngine:
    """Owns one worker's jobs, plans and times its steps, and parks states where jobs pass cuts.

    At most one of its timers is pending. A job joins or leaves the prompts only between steps.
    """

    def __init__(
        self,
        machine: Machine,
        policy: StepPolicy,
        clock: SimulatedClock,
        memory: SimulatedMemory,
        listener: JobListener,
    ) -> None:
        self.machine, self._policy, self._clock = machine, policy, clock
        self._memory, self._listener = memory, listener
        self.same_device: Sequence[SimulatedEngine] = ()
        self.device_share = 0.0
        """Of the step in progress, the share in which its kernels want the device."""
        self.jobs: dict[str, Job] = {}
        self._later: list[tuple[int, Callable[[], None]]] = []
        self._prompts: dict[str, Job] = {}
        self._decoding: list[tuple[int, int, Job]] = []
        self._num_steps = self._num_context_tokens = 0
        self._numbers, self._is_stepping = count(), False
        self._run: tuple[float, Step] | None = None
        self._timer = SimulatedTimer(None)

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        # vLLM schedules a step ahead, so a busy engine takes a newcomer one step late.
        self.after_steps(1, partial(self._prompts.__setitem__, job.id, job))

    def abort(self, job_id: str) -> None:
        """Only a prompt: no simulated client leaves in mid-answer."""
        self.after_steps(1, partial(self._drop, job_id))

    def _drop(self, job_id: str) -> None:
        if job := self._prompts.pop(job_id, None):
            del self.jobs[job_id]
            if job.has_memory:
                self._memory.release(job.pages)

    def after_steps(self, count: int, action: Callable[[], None]) -> None:
        """After the step in progress and `count` more, or as soon as it has nothing to compute."""
        self._later.append((count, action))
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
        self._timer.cancel()
        self._timer = self._clock.call_later(seconds, action)

    def _describe(self, job: Job) -> PendingPrompt:
        """Memory is counted in blocks of one byte."""
        size = job.pages, job.num_reserved_tokens
        return PendingPrompt(
            id=job.id,
            num_remaining_tokens=job.num_prompt_tokens - job.position,
            max_chunk_tokens=job.num_prompt_tokens - job.position,
            num_missing_blocks=0 if job.has_memory else self._memory.count_missing_bytes(*size),
            priority=job.priority,
            has_memory=job.has_memory,
            is_pulling=job.is_pulling,
            num_unoffered_rows=job.num_unoffered_rows,
            num_part_rows=job.num_part_rows,
        )

    def _plan(self) -> dict[str, int]:
        """The tokens that each prompt computes in this step. Those that start take their memory."""
        memory, num_streams = self._memory, len(self._decoding)
        num_running = num_streams + sum(job.has_memory for job in self._prompts.values())
        inputs = StepInputs(
            prompts=list(map(self._describe, self._prompts.values())),
            max_tokens=max(1, self.machine.step_tokens - num_streams),
            num_streams=num_streams,
            num_free_blocks=memory.capacity_bytes - memory.used_bytes,
            num_free_slots=self.machine.max_running - num_running,
        )
        counts = {}
        for name, num_tokens in self._policy.plan(inputs).items():
            job = self._prompts[name]
            if not job.has_memory:
                job.has_memory = True
                self._listener.on_admit(job)
            if not job.is_pulling:
                counts[name] = job.clip_chunk(num_tokens, self._write_ability)
                self._park_if_cut(job, counts[name])
        self._listener.make_room()
        return counts

    @property
    def awaited_keys(self) -> set[bytes]:
        return {job.resume_key for job in self.jobs.values() if not job.has_memory}

    def _park_if_cut(self, job: Job, num_tokens: int) -> None:
        """At the start of a chunk, and inside it."""
        snapshots, chunk = job.snapshots, range(job.position, job.position + num_tokens)
        kept = snapshots.settle_cuts(chunk, self._write_ability)
        if reason := snapshots.cuts.pop(job.position, None):
            kept[job.position] = reason
        for position in sorted(filter(None, kept)):
            self._listener.park(job, position, kept[position])

    @property
    def _write_ability(self) -> WriteAbility:
        return FLASH_KDA_STATES if self.machine.is_gpu else ANY_STATES

    def _do_what_is_due(self, is_idle: bool) -> None:
        while due := [action for count, action in self._later if is_idle or count <= 0]:
            self._later = [each for each in self._later if not is_idle and each[0] > 0]
            for action in due:
                action()
            self._listener.send_offers()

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
        step.seconds = max(kernels / share, launch)

    def _end_step(self, step: Step, num_steps: int, counts: dict[str, int]) -> None:
        self._run = None
        self._num_steps += num_steps
        self._num_context_tokens += num_steps * step.num_decodes
        for name, num_tokens in counts.items():
            job = self._prompts[name]
            job.position += num_tokens
            self._listener.on_chunk(job)
            if job.position == job.num_prompt_tokens:
                del self._prompts[name]
                last_step = self._num_steps + max(0, job.num_output_tokens - 1)
                heapq.heappush(self._decoding, (last_step, next(self._numbers), job))
                self._num_context_tokens += job.position
        while self._decoding and self._decoding[0][0] <= self._num_steps:
            self._finish(heapq.heappop(self._decoding)[2])
        has_computed = bool(step.num_prefill_tokens or step.num_decodes)
        for _ in range(num_steps if has_computed else 0):
            self._policy.observe(step)
        self._listener.send_report(step if has_computed else None)
        self._begin_step()

    def _finish(self, job: Job) -> None:
        """The last token of an answer is never fed."""
        length = job.position + max(0, job.num_output_tokens - 1)
        self._num_context_tokens -= length
        reason = job.snapshots.explain_ending(length, is_answer=length > job.position)
        self._listener.park(job, length, reason)
        self._memory.release(job.pages)
        self._listener.make_room()
        del self.jobs[job.id]
        self._listener.on_end(job)

    def _idle(self, num_reports: int) -> None:
        if num_reports:
            self._after(_RUN_SECONDS, partial(self._idle, num_reports - 1))
        self._listener.send_report()
