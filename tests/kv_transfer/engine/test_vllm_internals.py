"""How vLLM's insides must behave for the adapters. An upgrade that changes any of it fails here.

An override that vLLM no longer calls, or an attribute that it no longer reads, raises nothing, so
each test watches an effect on a real engine. test_topologies.py covers the data-parallel ones.
"""

import inspect
import re
from contextlib import nullcontext

import pytest

from cluster_api.state_writes import WriteAbility
from engine_host.engine import EngineObserver
from tests.support.answers import assert_same, fresh_salt, prompt_of
from tests.support.rig import ask, writing_states

pytestmark = pytest.mark.engine
NO_STATES = WriteAbility()

# Each override, and what vLLM's own method takes.
SCHEDULER_HOOKS = {
    "schedule": "throttle_prefills",
    "has_requests": "",
    "should_schedule": "",
    "get_grammar_bitmask": "scheduler_output",
    "update_from_output": "scheduler_output model_runner_output",
    "finish_requests": "request_ids finished_status",
    "_handle_blocked_waiting_request": "request",
    "_get_local_prefix_cache_hit": "request max_cache_hit_length",
    "_mamba_block_aligned_split": (
        "request num_new_tokens num_new_local_computed_tokens num_external_computed_tokens"
    ),
    "_build_kv_connector_meta": "connector scheduler_output",
    "_free_request": "request delay_free_blocks",
}


class StepLog(EngineObserver):
    def __init__(self, rig):
        self.events, self.chunks, self.num_wanted_steps = [], [], 0
        self._observers = rig.scheduler.observers
        rig.engine.add_observer(self)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._observers.remove(self)

    @property
    def has_work(self):
        return self.num_wanted_steps > 0

    def before_schedule(self):
        self.num_wanted_steps -= 1

    def on_scheduled(self, num_tokens, drafts):
        self.chunks += num_tokens.values()
        self.events += ["scheduled"] * bool(num_tokens)

    def on_launched(self):
        self.events.append("launched")

    def on_step_ended(self, num_tokens):
        self.events += ["ended"] * bool(num_tokens)

    def on_dropped(self, request_ids):
        self.events += request_ids


def scheduler_hooks(rig):
    from vllm.v1.core.sched.scheduler import Scheduler

    ours = (cls for cls in type(rig.scheduler).__mro__ if ".vllm_adapter." in cls.__module__)
    names = {name for cls in ours for name in vars(cls) if not name.startswith("_" * 2)}
    return {
        name: " ".join(list(inspect.signature(getattr(Scheduler, name)).parameters)[1:])
        for name in names
        if inspect.isfunction(getattr(Scheduler, name, None))
    }


def test_vllm_has_every_scheduler_hook_with_the_same_arguments(rig):
    assert rig.call(scheduler_hooks) == SCHEDULER_HOOKS


def our_own_connector_methods(rig):
    ours = type(rig.scheduler.connector)
    inherited = {name for base in ours.__bases__ for name in dir(base)}
    return [name for name in vars(ours) if not name.startswith("_") and name not in inherited]


def test_every_other_connector_method_is_one_that_vllm_knows(rig):
    assert rig.call(our_own_connector_methods) == ["bind_snapshot_manager"]


def layouts(rig):
    return rig.snapshots.spec.layout, rig.memory.layout


def test_the_ranks_layout_is_known_when_the_scheduler_is_made(rig):
    of_manager, of_rank = rig.call(layouts)
    assert of_manager.regions == of_rank.regions


def logged_run(rig, submit, has_split_hook=True, writes_states=False):
    rig.scheduler.need_mamba_block_aligned_split = has_split_hook
    try:
        with (
            StepLog(rig) as log,
            nullcontext() if writes_states else writing_states(rig, NO_STATES),
        ):
            rig.run(submit)
    finally:
        rig.scheduler.need_mamba_block_aligned_split = True
    return log.events, log.chunks


def test_each_step_is_scheduled_then_launched_then_ended_and_steps_overlap(rig):
    events, _ = rig.call(logged_run, ask(prompt_of(20), max_tokens=1))
    assert events == ["scheduled", "launched", "scheduled", "launched", "ended", "ended"]


@pytest.mark.parametrize("has_split_hook, expected", [(True, [37, 62, 1]), (False, [100])])
def test_chunks_end_at_cuts_only_because_vllm_asks_where_to_split(rig, has_split_hook, expected):
    submit = ask(prompt_of(100), checkpoints=[37], max_tokens=1)
    assert rig.call(logged_run, submit, has_split_hook)[1] == expected


def test_a_turn_takes_one_pass_and_the_states_written_inside_it_are_exact(rig):
    salt, prompt = fresh_salt(), prompt_of(1000)
    submit = ask(prompt, salt, checkpoints=[37, 950], max_tokens=1)
    assert rig.call(logged_run, submit, True, True)[1] == [1000]
    for length in (37, 950, 999):
        branch = prompt[:length] + prompt_of(3, seed=1)
        warm = rig.run(ask(branch, salt))
        assert warm.cached == length
        assert_same(warm, rig.run(ask(branch)))


def steps_for_an_observer(rig):
    with StepLog(rig) as log:
        log.num_wanted_steps = 3
        rig.settle()
    return log.num_wanted_steps


def test_an_engine_with_no_request_schedules_while_an_observer_has_work(rig):
    assert rig.call(steps_for_an_observer) == 0


def logged_abort(rig, submit):
    with StepLog(rig) as log:
        rig.abort_after(submit, 1)
    return log.events


def test_an_abort_reaches_observers(rig):
    submit = ask(prompt_of(20))
    assert submit.attempt_id in rig.call(logged_abort, submit)


def logged_prefill(rig, submit, *others):
    with StepLog(rig) as log, nullcontext() if others else writing_states(rig, NO_STATES):
        rig.run(submit, *others, settle=False)
    rig.step_until(lambda: not rig.engine.has_work)
    parts = [(part.first_row, part.end_row) for part in rig.snapshots.take_offers()]
    rig.snapshots.end_lease(submit.export_lease_id)
    return log.events, parts


def test_an_offers_checksums_do_not_hold_up_the_next_step(rig):
    submit = ask(prompt_of(200), checkpoints=[130])
    submit.export_lease_id = "lease"
    events, parts = rig.call(logged_prefill, submit)
    assert events == ["scheduled", "launched"] * 2 + ["ended"] * 2
    assert parts == [(0, 128), (128, 199)]


@pytest.mark.parametrize("lease_id", ["lease", ""])
def test_no_other_prompt_is_launched_before_a_finished_one_is_collected(rig, lease_id):
    submit = ask(prompt_of(200))
    submit.export_lease_id = lease_id
    events, _ = rig.call(logged_prefill, submit, ask(prompt_of(2100), max_tokens=1))
    assert events[:4] == ["scheduled", "launched", "ended", "scheduled"]


def without_state_copies(rig, submit):
    tables = rig.scheduler.tables
    add_copies = tables.add_copies_to

    def add_none(output):
        vllms_own, pinned = output.kv_cache_block_copies, add_copies(output)
        output.kv_cache_block_copies = vllms_own
        return pinned

    tables.add_copies_to = add_none
    try:
        with writing_states(rig, NO_STATES):
            rig.run(submit)
    finally:
        del tables.add_copies_to


@pytest.mark.parametrize("is_copied", [True, False])
def test_a_hit_at_any_length_is_exact_only_because_vllm_makes_our_block_copies(rig, is_copied):
    salt, prefix = fresh_salt(), prompt_of(37, is_copied)
    first, turn = ask(prefix + prompt_of(30), salt, checkpoints=[37]), prefix + prompt_of(9)
    rig.call(logged_run if is_copied else without_state_copies, first)
    warm, cold = rig.run(ask(turn, salt)), rig.run(ask(turn))
    assert warm.cached == 37
    assert (warm.logprobs == pytest.approx(cold.logprobs, abs=1e-4)) == is_copied


def parked_as_blocks_are_taken(rig):
    tables = rig.scheduler.tables
    counts = [len(rig.parked())]
    for num_left in (tables.num_parked_blocks, 0):
        rig.shrink_to(num_left)
        counts.append(len(rig.parked()))
    return counts


def test_vllm_allocates_from_our_free_queue_which_evicts_only_when_nothing_is_empty(rig):
    rig.run(ask(prompt_of(50)))
    assert rig.call(parked_as_blocks_are_taken) == [2, 2, 0]


def traces_of_vllms_prefix_cache(rig, submit):
    """A stream's hashes, the blocks that got one, and the blocks that it holds past a page edge."""
    rig.start(submit)
    request, tables = rig.scheduler.requests[submit.attempt_id], rig.scheduler.tables
    rig.step_until(lambda: request.num_output_tokens >= 12)
    num_held = tables.num_blocks_of(submit.attempt_id)
    rig.finish(submit)
    num_hashed = sum(block.block_hash is not None for block in tables.pool.blocks)
    num_needed = sum(2 if kind.is_prefix else 1 for kind in tables.kinds)
    return len(request.block_hashes), num_hashed, num_held - num_needed


def test_vllms_own_prefix_cache_hashes_nothing_and_keeps_no_state(rig):
    submit = ask(prompt_of(rig.block_size() - 4), max_tokens=20)
    assert rig.call(traces_of_vllms_prefix_cache, submit) == (0, 0, 0)


def stopped_early(rig, submit):
    rig.start(submit)
    rig.step_until(lambda: len(rig.results[submit.attempt_id].tokens) >= 4)
    rig.engine.stop_early(submit.attempt_id)
    return rig.finish(submit)


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 1, "seed": 7}, {"regex": "[a-c]{3}[0-9]{5}[x-z]{20}"}],
    ids=["greedy", "seeded", "grammar"],
)
def test_a_stream_that_is_stopped_early_resumes_past_its_prompt_with_the_same_tokens(rig, sampling):
    salt, prompt, sampling = fresh_salt(), prompt_of(30), {"max_tokens": 14, **sampling}
    whole = rig.run(ask(prompt, **sampling))
    head = rig.call(stopped_early, ask(prompt, salt, **sampling))
    successor = ask(prompt, salt, **sampling)
    successor.request.output_token_ids.extend(head.tokens)
    tail = rig.run(successor)
    assert tail.cached == len(prompt) + len(head.tokens) - 1
    assert head.tokens + tail.tokens == whole.tokens
    assert "regex" not in sampling or re.fullmatch(rb"[a-c]{3}\d{5}[x-z]+", bytes(whole.tokens))


def preemptions(rig, submits):
    for submit in submits:
        rig.start(submit)
    requests = [rig.scheduler.requests[submit.attempt_id] for submit in submits]
    rig.step_until(lambda: all(request.num_output_tokens for request in requests))
    rig.shrink_to(0)
    rig.step_until(lambda: any(request.num_preemptions for request in requests))
    counts = [request.num_preemptions for request in requests]
    rig.scheduler.tables.pool.free_blocks(rig.held)
    rig.held = []
    for submit in submits:
        rig.finish(submit)
    return counts


def test_vllm_preempts_the_request_that_we_put_last(rig):
    calm = ask(prompt_of(20), max_tokens=40)
    urgent = ask(prompt_of(rig.block_size() - 12), max_tokens=20)
    urgent.request.priority = -1
    assert rig.call(preemptions, [calm, urgent]) == [1, 0]


def wakings_in_a_handoff(rig):
    wakings = []
    rig.engine.add_progress_listener(lambda: wakings.append(1))
    result = rig.handoff(prompt_of(50))
    return result, len(wakings)


def test_a_rank_in_this_process_wakes_the_host_when_its_pull_ends(rig):
    result, num_wakings = rig.call(wakings_in_a_handoff)
    assert (result.source, num_wakings) == ("PEER", 1)
    assert_same(result, rig.run(ask(prompt_of(50))))
