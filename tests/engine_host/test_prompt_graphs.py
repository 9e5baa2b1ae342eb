"""The arithmetic of padding and of choosing. tests/gpu/test_prompt_graphs.py runs the graphs."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engine_host.vllm_adapter.prompt_graphs.choice import GraphCosts
from engine_host.vllm_adapter.prompt_graphs.padding import PADDING, GraphShape, pad_step

SHAPE = GraphShape(num_prompt_rows=64, num_prompt_slots=4, num_streams=5)


@given(st.lists(st.sampled_from([1, 1, 1, 2, 20, 30, 61, 62]), max_size=9))
def test_every_token_has_a_row_in_its_own_requests_slot_or_the_step_is_refused(given_lengths):
    lengths = np.array(given_lengths, np.int64)
    prompts = lengths[lengths > 1]
    step = pad_step(lengths, lengths == 1, SHAPE)
    fits = len(prompts) < 4 and sum(prompts) + 4 - len(prompts) <= 64 and sum(lengths == 1) <= 5
    assert (step is not None) == fits
    if step:
        assert step.tokens[step.rows].tolist() == list(range(sum(lengths)))
        assert sum(step.tokens != PADDING) == sum(lengths)
        assert all(np.diff(step.slot_starts) > 0) and step.slot_starts[-1] == 64
        slot_of_row = np.repeat(range(9), [*np.diff(step.slot_starts), *[1] * 5])
        owners = np.repeat(range(len(lengths)), lengths)
        assert step.requests[slot_of_row[step.rows]].tolist() == owners.tolist()
        assert all(step.requests[slot_of_row[step.tokens == PADDING]] == PADDING)


def test_a_graph_is_passed_over_only_where_absorbed_attention_costs_more_than_launching():
    one_rank, whole = GraphCosts(0.25, 2e-5, 1e-9), GraphCosts(0.25, 2e-5, 8e-9)
    history = np.array([100_000])
    assert one_rank.favour_graph(np.array([1500]), history)
    assert whole.favour_graph(np.array([100]), history)
    assert not whole.favour_graph(np.array([1500]), history)


def test_launching_costs_less_in_the_sizes_that_vllm_has_graphs_for():
    small, large = (GraphCosts(0.25, 2e-5, 1e-9, size) for size in (512, 8192))
    history = np.array([100_000])
    assert small.favour_graph(np.array([1500]), history)
    assert not large.favour_graph(np.array([1500]), history)
    assert large.favour_graph(np.array([650]), history)
