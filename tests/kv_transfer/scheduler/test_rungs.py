"""Where a long prompt's ladder ends up, with a kernel that writes one state in a pass."""

import pytest

from cluster_api.keys import PrefixKeys
from cluster_api.state_writes import ANY_STATES, FLASH_KDA_STATES, WriteAbility
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason, plan_cuts, plan_loose_rungs

TOOLS, SYSTEM = 7680, 14_336


def compute(length, step_tokens, checkpoints=(), ability=FLASH_KDA_STATES):
    """Each chunk's end, and the states that are kept before the prompt's end."""
    cuts = plan_cuts(length, checkpoints, 0, 0, 8192)
    state = RequestSnapshotState(PrefixKeys(b""), cuts, plan_loose_rungs(length, 8192))
    ends, kept = [0], {}
    while (start := ends[-1]) < length:
        end = state.chunk_end(range(start, min(start + step_tokens, length)), length, ability)
        kept |= state.settle_cuts(range(start, end), ability)
        if start in state.cuts:
            kept[start] = state.cuts[start]
        ends.append(end)
    return ends[1:], dict(sorted(kept.items()))


def test_two_rungs_in_an_agents_preamble_replace_the_lowest():
    assert list(plan_loose_rungs(30_000, 8192)) == [TOOLS, SYSTEM, 16_384, 24_576]
    assert list(plan_loose_rungs(70_000, 8192)) == [TOOLS, SYSTEM, 16_384, 32_768, 49_152, 65_536]
    assert plan_loose_rungs(10_000, 8192) == {TOOLS: Reason.PREAMBLE}
    assert plan_loose_rungs(7000, 8192) == plan_loose_rungs(70_000, 0) == {}


@pytest.mark.parametrize("step_tokens", [4096, 8192, 12_000, 16_384, 32_768])
def test_both_ends_of_the_preamble_are_kept_in_their_places_whatever_the_step(step_tokens):
    _, kept = compute(70_000, step_tokens)
    assert [at for at, why in kept.items() if why == Reason.PREAMBLE] == [TOOLS, SYSTEM]


@pytest.mark.parametrize(
    ("length", "checkpoints", "ability", "ends"),
    [
        (40_000, (), FLASH_KDA_STATES, [SYSTEM, SYSTEM + 16_384, 40_000]),
        (16_000, (), FLASH_KDA_STATES, [16_000]),
        (40_000, (15_008,), FLASH_KDA_STATES, [16_384, 32_768, 40_000]),
        (40_000, (), ANY_STATES, [16_384, 32_768, 40_000]),
    ],
)
def test_a_chunk_ends_early_only_for_a_guess_that_its_pass_cannot_write(
    length, checkpoints, ability, ends
):
    assert compute(length, 16_384, checkpoints, ability)[0] == ends


@pytest.mark.parametrize(
    ("checkpoints", "lowest"),
    [((), [TOOLS, SYSTEM, SYSTEM + 16_384]), ((512,), [512, 16_384, 32_768])],
)
def test_the_rung_above_the_preamble_is_kept_only_if_the_preambles_are_not(checkpoints, lowest):
    assert list(compute(70_000, 16_384, checkpoints)[1])[:3] == lowest


def test_a_kernel_that_writes_no_state_ends_no_chunk_for_a_rung():
    assert compute(40_000, 16_384, ability=WriteAbility())[0][:2] == [16_384, 32_768]


@pytest.mark.parametrize(
    ("step_tokens", "kept"),
    [
        (9000, {TOOLS: Reason.PREAMBLE, 9000: Reason.PREAMBLE, 14_600: Reason.NEAR_END}),
        (16_384, {14_032: Reason.NEAR_END}),
    ],
)
def test_the_last_chunk_writes_the_state_near_its_end_and_not_the_preambles(step_tokens, kept):
    assert compute(15_050, step_tokens)[1] == kept
