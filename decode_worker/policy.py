"""How much prefill a step may carry beside streams, and when a handoff takes its memory."""

from dataclasses import replace

from cluster_api.config.worker import DecodeConfig
from cluster_api.proto.worker_pb2 import Step
from engine_host.step_policy import Grants, PendingPrompt, StepInputs
from prefill_worker.policy import PromptOrder

# Of a full step, what prompts may take while there are streams.
STEP_SHARE = 0.5
# Prompt time that quiet streams save up, so that a lone turn never waits.
MAX_CREDIT_SECONDS = 0.5
# Prompt time that small turns may still take while the credit is spent, so that they do not wait
# out a large chunk's debt. It is given once for each debt, so that they cannot starve the others.
OVERDRAFT_SECONDS = 0.25
SMALL_TURN_TOKENS = 1024
# A handoff takes memory this many of its source's steps before the end, so that its rows still
# move while the last ones are computed.
HANDOFF_STEPS = 2


class StreamFirstPolicy:
    """Every worker's step policy, since workers change role. Without streams, steps run full.

    A step with a prompt in it stalls every stream. Such steps spend credit, which steps without
    one earn. Over any stretch they therefore take at most `prefill_share` of the time, beyond the
    saved credit, the overdraft and the steps in flight. Turns that wait then share one pass.

    It owns that credit, and runs on the engine's thread.
    """

    def __init__(self, config: DecodeConfig) -> None:
        self._prefill_share, self._order = config.prefill_share, PromptOrder()
        self._credit_seconds, self._overdraft_seconds = MAX_CREDIT_SECONDS, OVERDRAFT_SECONDS

    def plan(self, inputs: StepInputs) -> Grants:
        prompts = [prompt for prompt in inputs.prompts if not _is_far_off(prompt)]
        inputs = replace(inputs, prompts=prompts)
        if not inputs.num_streams:
            self._credit_seconds = MAX_CREDIT_SECONDS
            return self._order.fill(inputs, inputs.max_tokens)
        max_tokens = max(1, int(STEP_SHARE * inputs.max_tokens))
        if self._credit_seconds >= 0:
            return self._order.fill(inputs, max_tokens)
        small = min(SMALL_TURN_TOKENS, max_tokens) if self._overdraft_seconds > 0 else 0
        return self._order.fill(inputs, small, may_cut=False)

    def observe(self, step: Step) -> None:
        if not step.num_decodes or self._prefill_share == 1:
            return
        if self._credit_seconds >= 0:
            self._overdraft_seconds = OVERDRAFT_SECONDS
        elif step.num_chunks:
            self._overdraft_seconds -= step.seconds
        rate = -1.0 if step.num_chunks else self._prefill_share / (1 - self._prefill_share)
        self._credit_seconds = min(self._credit_seconds + rate * step.seconds, MAX_CREDIT_SECONDS)


def _is_far_off(prompt: PendingPrompt) -> bool:
    """Whether it would only hold memory while its source computes."""
    is_near = prompt.num_unoffered_rows <= HANDOFF_STEPS * prompt.num_part_rows
    return not (is_near or prompt.has_memory)
