"""Makes vLLM's scheduler carry out a step policy, and tell observers of each step."""

from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.request import Request, RequestStatus

from engine_host.engine import EngineObserver
from engine_host.step_policy import Grants, PendingPrompt, StepInputs, StepPolicy
from kv_transfer.scheduler.starts import ExpectedStart
from kv_transfer.vllm_adapter.scheduler import SnapshotScheduler

_COMPILING = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
_PULLING = RequestStatus.WAITING_FOR_REMOTE_KVS


class PolicyScheduler(SnapshotScheduler):
    """vLLM still allocates and builds the step, but a prompt gets only what the policy grants.

    It owns the step's grants and calls the engine's observers, on the engine's thread. Streams are
    in every step, and a prompt is never preempted before one of them.
    """

    def __init__(self, *args: Any, step_policy: StepPolicy, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._step_policy = step_policy
        self.observers: list[EngineObserver] = []
        self._grants: Grants = {}
        self._prompts: dict[str, PendingPrompt] = {}
        # vLLM now preempts the last of `running`, whose order is set here.
        self.policy = SchedulingPolicy.FCFS
        self._ending_steps: list[SchedulerOutput] = []
        """Those in flight that give a first token, or an offer's last part."""

    @property
    def has_observer_work(self) -> bool:
        return any(observer.has_work for observer in self.observers)

    def has_requests(self) -> bool:
        return bool(super().has_requests()) or self.has_observer_work

    def should_schedule(self) -> bool:
        """Collect an ending step first, or it would wait out the launch of another prompt's.

        A pipeline needs a step for each stage.
        """
        if len(self._ending_steps) >= self.num_stages and any(
            not state.has_started or self.requests[request_id].is_prefill_chunk
            for request_id, state in self.snapshots.states.items()
        ):
            return False
        return bool(super().should_schedule())

    def schedule(self, *args: Any) -> SchedulerOutput:
        for observer in self.observers:
            observer.before_schedule()
        inputs, starts = self._step_inputs()
        self._prompts = {prompt.id: prompt for prompt in inputs.prompts}
        self._grants = self._step_policy.plan(inputs)
        self._wait_for_saves(starts)
        self.running.sort(key=self._preemption_order)
        # Or one request's allocation could evict the snapshot that the next was admitted on.
        is_alone = len(self._grants) == 1 and not self.tables.num_used_blocks
        admitted = {i: starts[i] for i in self._grants if i in starts}
        pinned = [] if is_alone else [b for each in admitted.values() for b in chain(*each.blocks)]
        self.tables.pin(pinned)
        reloads = {i: start.reload_key for i, start in admitted.items() if start.reload_key}
        waiting = (start for i, start in starts.items() if i in reloads or i not in admitted)
        self.snapshots.set_awaited({start.resume_key for start in waiting})
        for request_id, key in reloads.items():
            del self._grants[request_id]
            self.snapshots.start_reload(request_id, key)
        output = super().schedule(*args)
        self.tables.unpin(pinned)
        if self._is_ending(output):
            self._ending_steps.append(output)
        for observer in self.observers:
            observer.on_scheduled(output.num_scheduled_tokens, output.scheduled_spec_decode_tokens)
        return output

    def get_grammar_bitmask(self, *args: Any, **kwargs: Any) -> Any:
        """vLLM asks for the mask as soon as it has launched a step."""
        for observer in self.observers:
            observer.on_launched()
        return super().get_grammar_bitmask(*args, **kwargs)

    def update_from_output(self, output: SchedulerOutput, model_output: Any) -> Any:
        self._ending_steps = [step for step in self._ending_steps if step is not output]
        for observer in self.observers:
            observer.on_step_ended(output.num_scheduled_tokens)
        batches = super().update_from_output(output, model_output)
        for observer in self.observers:
            observer.on_outputs(batches.values())
        return batches

    def finish_requests(self, *args: Any, **kwargs: Any) -> Any:
        finished = super().finish_requests(*args, **kwargs)
        for observer in self.observers:
            observer.on_dropped([request.request_id for request in finished])
        return finished

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        return request.request_id in self._grants

    def _mamba_block_aligned_split(self, request: Request, num_new_tokens: int, *hits: int) -> int:
        if prompt := self._prompts.get(request.request_id):
            granted = self._grants.get(prompt.id, 0)
            # vLLM pads a last token with drafts, so that the step can replay a graph.
            is_last = granted == prompt.num_remaining_tokens == 1
            num_new_tokens = min(num_new_tokens, granted + is_last * self.num_spec_tokens)
        return super()._mamba_block_aligned_split(request, num_new_tokens, *hits)

    def _wait_for_saves(self, starts: dict[str, ExpectedStart]) -> None:
        """Takes back the largest grants, if they would evict what is still being saved."""
        if not self.snapshots.host.is_used:
            return
        resumed = {i: list(chain(*starts[i].blocks)) for i in self._grants if i in starts}
        needs = {i: self._count_new_blocks(i, resumed.get(i, [])) for i in self._grants}
        self.tables.pin(chain(*resumed.values()))
        order = sorted(needs, key=needs.__getitem__)
        for request_id, total in zip(order, accumulate(needs[i] for i in order), strict=True):
            if needs[request_id] and not self.snapshots.host.make_way(total):
                del self._grants[request_id]
        self.tables.unpin(chain(*resumed.values()))

    def _count_new_blocks(self, request_id: str, resumed: list[int]) -> int:
        """The most that its grant takes in this step. A pull or a reload takes all at once."""
        prompt, is_idle = self._prompts[request_id], self.tables.idle_blocks.__contains__
        num_new = max(0, prompt.num_missing_blocks - sum(map(is_idle, resumed)))
        if prompt.is_pulling:
            return num_new
        return min(num_new, self.tables.num_peak_blocks(self._grants[request_id]))

    def _is_ending(self, output: SchedulerOutput) -> bool:
        if any(part.end_row == part.num_tokens for part in output.kv_connector_metadata.jobs.seals):
            return True
        if self.parallel_config.data_parallel_size > 1:  # a pause would cost a dummy pass
            return False
        computed = (self.requests[i] for i in self._grants if i in output.num_scheduled_tokens)
        return not all(request.is_prefill_chunk for request in computed)

    def _preemption_order(self, request: Request) -> tuple[bool, bool, int, float]:
        """The last goes first: a replay, then the least urgent stream, and never a prompt."""
        is_stream = request.request_id not in self._prompts
        is_replay = self.snapshots.states[request.request_id].is_replay
        return is_replay, is_stream, request.priority, request.arrival_time

    def _step_inputs(self) -> tuple[StepInputs, dict[str, ExpectedStart]]:
        """Also gives, for each prompt that has not started, what it would resume from."""
        prompts, starts = [], {}
        num_streams = num_sampling = num_seated = 0
        for request_id, state in self.snapshots.states.items():
            request = self.requests[request_id]
            if request.status != RequestStatus.RUNNING:
                super()._handle_blocked_waiting_request(request)
            has_memory = request.status == RequestStatus.RUNNING or self._holds_kv_blocks(request)
            num_seated += has_memory
            if request.status == RequestStatus.RUNNING and not request.is_prefill_chunk:
                is_sampling = not self._needs_no_more_steps(request)
                num_sampling += is_sampling
                num_streams += is_sampling and not state.is_probe
            elif has_memory:
                prompts.append(self._started_prompt(request))
            elif request.status != _COMPILING:
                prompt, starts[request_id] = self._waiting_prompt(request)
                num_seated += prompt.has_memory
                prompts.append(prompt)
        num_free = self.tables.free.num_free_blocks - self.snapshots.num_spare_blocks
        if not (num_seated or self.snapshots.offers.leases.num_blocks):
            # No more memory will come. The estimate is generous, so the first prompt may try.
            prompts = [
                replace(one, num_missing_blocks=min(one.num_missing_blocks, num_free))
                for one in prompts
            ]
        inputs = StepInputs(
            prompts=prompts,
            max_tokens=self._prompt_budget(num_sampling, prompts),
            num_streams=num_streams,
            num_free_blocks=num_free,
            num_free_slots=self.max_num_active_reqs - num_seated,
        )
        return inputs, starts

    def _prompt_budget(self, num_sampling: int, prompts: list[PendingPrompt]) -> int:
        speculation = self.vllm_config.speculative_config
        draft_slots = speculation.max_num_new_slots_for_drafting if speculation else 0
        num_padded = sum(prompt.num_remaining_tokens == 1 for prompt in prompts)
        taken = num_sampling + (num_sampling + num_padded) * self.num_spec_tokens
        # vLLM starts no pull once the step is full.
        taken += any(prompt.is_pulling and not prompt.has_memory for prompt in prompts)
        num_inputs = self.scheduler_config.max_num_batched_tokens
        num_inputs -= draft_slots * (num_sampling + len(prompts) + 1)
        return int(max(1, min(self.max_num_scheduled_tokens, num_inputs) - taken))

    def _started_prompt(self, request: Request) -> PendingPrompt:
        start = request.num_computed_tokens
        num_held = self.tables.num_blocks_of(request.request_id)
        return PendingPrompt(
            request.request_id,
            num_remaining_tokens=request.num_tokens - start,
            max_chunk_tokens=self.snapshots.max_chunk_tokens(request, start),
            num_missing_blocks=max(0, self._num_peak_blocks(request) - num_held),
            priority=request.priority,
            has_memory=True,
            is_pulling=request.status == _PULLING,
        )

    def _waiting_prompt(self, request: Request) -> tuple[PendingPrompt, ExpectedStart]:
        max_tokens, pulls = request.get_max_cache_hit_length(None), self.snapshots.pulls
        expected = self.snapshots.foresee_start(request, max_tokens)
        start, source, is_pulling, reload_key, _ = expected
        # Its source's blocks cost nothing if something else keeps them in use already.
        num_missing = self._num_peak_blocks(request) - self.tables.num_rows_in_use(source)
        if num_reloading := self.snapshots.host.num_reloading_blocks(reload_key):
            num_missing = max(0, self._num_peak_blocks(request) - num_reloading)
        # A handoff's rows are reloaded early once. Twice, they would only evict others' in turn.
        is_early = bool(reload_key) and not self.snapshots.states[request.request_id].num_reloads
        is_offered = is_pulling and not is_early and pulls.is_expected(request.request_id)
        unoffered, part = pulls.progress(request.request_id) if is_offered else (0, 0)
        prompt = PendingPrompt(
            request.request_id,
            num_remaining_tokens=request.num_tokens - start,
            max_chunk_tokens=self.snapshots.max_chunk_tokens(request, start),
            num_missing_blocks=num_missing,
            priority=request.priority,
            has_memory=num_reloading > 0,
            is_pulling=is_pulling,
            num_unoffered_rows=unoffered,
            num_part_rows=part,
        )
        return prompt, expected

    def _num_peak_blocks(self, request: Request) -> int:
        num_tokens = request.num_tokens + self.num_spec_tokens + self.num_lookahead_tokens
        return self.tables.num_peak_blocks(num_tokens)


class AsyncPolicyScheduler(PolicyScheduler, AsyncScheduler):
    pass
