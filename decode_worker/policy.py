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
# A handoff takes memory this many of its source's steps before the end, so that its rows still
# move while the last ones are computed.
HANDOFF_STEPS = 2


class StreamFirstPolicy:
    """Every worker's step policy, since workers change role. Without streams, steps run full.

    A step with a prompt in it stalls every stream. Such steps spend credit, which steps without
    one earn. Over any stretch they therefore take at most `prefill_share` of the time, beyond the
    saved credit and the steps in flight. Turns that have to wait then share one pass.

    It owns that credit, and runs on the engine's thread.
    """

    def __init__(self, config: DecodeConfig) -> None:
        self._prefill_share, self._order = config.prefill_share, PromptOrder()
        self._credit_seconds = MAX_CREDIT_SECONDS

    def plan(self, inputs: StepInputs) -> Grants:
        if not inputs.num_streams:
            self._credit_seconds, max_tokens = MAX_CREDIT_SECONDS, inputs.max_tokens
        else:
            is_due = self._credit_seconds >= 0
            max_tokens = max(1, int(STEP_SHARE * inputs.max_tokens)) if is_due else 0
        prompts = [prompt for prompt in inputs.prompts if not _is_far_off(prompt)]
        return self._order.fill(replace(inputs, prompts=prompts), max_tokens)

    def observe(self, step: Step) -> None:
        if not step.num_decodes or self._prefill_share == 1:
            return
        rate = -1.0 if step.num_chunks else self._prefill_share / (1 - self._prefill_share)
        self._credit_seconds = min(self._credit_seconds + rate * step.seconds, MAX_CREDIT_SECONDS)


def _is_far_off(prompt: PendingPrompt) -> bool:
    """Whether it would only hold memory while its source computes."""
    is_near = prompt.num_unoffered_rows <= HANDOFF_STEPS * prompt.num_part_rows
    return not (is_near or prompt.has_memory)
