"""Which prompts get the next step, and when a prompt may start."""

from collections.abc import Iterator, Sequence

from engine_host.step_policy import Grants, PendingPrompt, StepInputs

# A prompt is overtaken by at most four times its own length.
AGEING = 0.25
# A start ages the others by this many tokens, so that requests which only pull cannot starve them.
_START_TOKENS = 64
# A turn of up to this share of a step rides along with whichever prompt is being computed.
SMALL_SHARE = 0.25
_RIDERS_SHARE = 0.5


class PromptOrder:
    """Finishes prompts one after another, the shortest remainder first, in full steps.

    At K3's depth a step with any prompt in it has a large fixed price, and each chunk expands its
    whole history again. So sharing steps evenly would make every prompt late. A prompt starts only
    if all that it and the started ones still need is free, so none has to be preempted.

    It owns each prompt's age, and runs on the engine's thread.
    """

    def __init__(self) -> None:
        self._num_served_tokens = 0
        self._arrivals: dict[str, int] = {}
        """For each prompt, `_num_served_tokens` when it came."""

    def fill(self, inputs: StepInputs, max_tokens: int, may_cut: bool = True) -> Grants:
        """Last tokens cost what a stream's do, so they may go beyond `max_tokens`.

        Without `may_cut`, only prompts whose whole remainder fits are given tokens.
        """
        served = self._num_served_tokens
        self._arrivals = {one.id: self._arrivals.get(one.id, served) for one in inputs.prompts}
        admitted = list(_admit(sorted(inputs.prompts, key=self._rank), inputs))
        grants = {one.id: 0 for one in admitted if one.is_pulling and not one.has_memory}
        ready = [one for one in admitted if not one.is_pulling]
        last = [one.id for one in ready if one.num_remaining_tokens == 1][: inputs.max_tokens]
        grants |= dict.fromkeys(last, 1)
        grants |= (_share if may_cut else _take_whole)(
            [one for one in ready if one.num_remaining_tokens > 1],
            min(max_tokens, inputs.max_tokens - len(last)),
        )
        num_starts = sum(one.id in grants and not one.has_memory for one in admitted)
        self._num_served_tokens += sum(grants.values()) + num_starts * _START_TOKENS
        return grants

    def _rank(self, prompt: PendingPrompt) -> tuple[int, float]:
        return prompt.priority, prompt.num_remaining_tokens + AGEING * self._arrivals[prompt.id]


def _admit(ordered: Sequence[PendingPrompt], inputs: StepInputs) -> Iterator[PendingPrompt]:
    """Nothing starts past the first prompt that does not fit, which would starve it."""
    promised = sum(one.num_missing_blocks for one in ordered if one.has_memory)
    num_blocks, num_slots = inputs.num_free_blocks - promised, inputs.num_free_slots
    for prompt in ordered:
        if not prompt.has_memory:
            num_blocks, num_slots = num_blocks - prompt.num_missing_blocks, num_slots - 1
        if prompt.has_memory or min(num_blocks, num_slots) >= 0:
            yield prompt


def _share(ordered: Sequence[PendingPrompt], max_tokens: int) -> Grants:
    """Small turns first, in up to half of the step, and then each prompt in its order."""
    grants: Grants = {}
    room = int(_RIDERS_SHARE * max_tokens)
    for prompt in ordered:
        is_small = prompt.num_remaining_tokens <= SMALL_SHARE * max_tokens
        if is_small and prompt.priority <= ordered[0].priority and prompt.max_chunk_tokens <= room:
            grants[prompt.id] = prompt.max_chunk_tokens
            room -= prompt.max_chunk_tokens
    room = max_tokens - sum(grants.values())
    for prompt in ordered:
        if room > 0 and prompt.id not in grants:
            grants[prompt.id] = min(prompt.max_chunk_tokens, room)
            room -= grants[prompt.id]
    return grants


def _take_whole(ordered: Sequence[PendingPrompt], max_tokens: int) -> Grants:
    grants: Grants = {}
    for prompt in ordered:
        if prompt.num_remaining_tokens <= max_tokens and prompt.priority <= ordered[0].priority:
            grants[prompt.id] = prompt.max_chunk_tokens
            max_tokens -= prompt.max_chunk_tokens
    return grants
