from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster_api.keys import PrefixKeys, count_shared_tokens, pack_tokens
from kv_transfer.scheduler.cache import SnapshotCache
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason, plan_cuts


class Everything:
    def __contains__(self, _):
        return True


def keys_of(tokens, salt=""):
    return PrefixKeys(pack_tokens(tokens), salt)


class Parking:
    """Pages of 64 tokens, shared by whatever has the same tokens, and a state in one block."""

    def __init__(self, half_life_blocks=1e6):
        self.freed, self._pages, self._ids = [], {}, count()
        self.cache = SnapshotCache(self.freed.append, half_life_blocks)

    def park(self, tokens, reason=Reason.ANSWER_END):
        keys = keys_of(tokens)
        ends = (min(end, len(tokens)) for end in range(64, len(tokens) + 64, 64))
        pages = [self._pages.setdefault(keys.at(end), next(self._ids)) for end in ends]
        return self.cache.park(keys, len(tokens), (pages, [next(self._ids)]), reason)

    def evict_one(self, idle=None):
        before = set(self.cache)
        self.cache.evict_one(idle or Everything())
        (gone,) = before - set(self.cache)
        return gone


runs = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from([1, 63, 64, 65])), min_size=1, max_size=4
)
prompts = runs.map(lambda runs: [token for token, length in runs for _ in range(length)])


@settings(max_examples=60, deadline=None)
@given(st.lists(prompts, max_size=8), prompts, st.integers(0, 3))
def test_a_match_is_what_a_scan_of_every_snapshot_finds(parked, prompt, num_evictions):
    parking, keys, limit = Parking(), keys_of(prompt), len(prompt) - 1
    tokens_of = {parking.park(tokens): tokens for tokens in parked}
    for _ in range(min(num_evictions, len(tokens_of))):
        del tokens_of[parking.evict_one()]
    lengths = [len(t) for t in tokens_of.values() if len(t) <= limit and prompt[: len(t)] == t]
    shared = [count_shared_tokens(snapshot.chain, keys.chain) for snapshot in tokens_of]
    match = parking.cache.match(keys, limit)
    assert match.num_resumable_tokens == max(lengths, default=0)
    assert match.num_rows == min(limit, max([*lengths, *shared], default=0))
    if match.num_rows:
        assert tokens_of[match.rows][: match.num_rows] == prompt[: match.num_rows]


@settings(max_examples=100, deadline=None)
@given(st.lists(prompts, min_size=1, max_size=10), st.integers(1, 20))
def test_the_coldest_sessions_free_enough_and_none_is_spare(parked, num_wanted):
    parking = Parking()
    for tokens in sorted(parked, key=len):
        parking.park(tokens)
    coldest = parking.cache.find_coldest(num_wanted, Everything())
    last_leaf = [each for each in coldest if not each.children][-1]
    for snapshot in coldest:
        assert snapshot is not last_leaf or len(parking.freed) < num_wanted
        parking.cache.evict(snapshot)
    assert len(parking.freed) >= num_wanted or not list(parking.cache)


def test_no_session_is_cold_while_superseded_states_would_make_the_room():
    parking = Parking()
    turns = [parking.park([1] * (100 + turn)) for turn in range(4)]
    parking.cache.supersede(keys_of([1] * 200), 102)
    # Each of the three has a state and a last page of its own.
    assert parking.cache.find_coldest(6, Everything()) == []
    assert parking.cache.find_coldest(7, Everything()) == turns[::-1]


def test_another_salt_matches_nothing():
    parking = Parking()
    parking.park([1] * 100)
    assert parking.cache.match(keys_of([1] * 200, "other"), 199).num_rows == 0


def test_a_block_is_freed_once_when_its_last_snapshot_goes():
    parking = Parking()
    short, long = parking.park([1] * 64), parking.park([1] * 128)
    parking.cache.evict(short)
    assert parking.freed == short.blocks[1]
    parking.cache.evict(long)
    assert sorted(parking.freed) == sorted({*short.block_ids(), *long.block_ids()})


def test_a_superseded_state_goes_before_anything_else():
    parking = Parking()
    parking.park([2], Reason.INTERVAL)
    parking.park([1] * 100, Reason.CHECKPOINT)
    old = parking.park([1] * 5000)
    parking.park([1] * 5001)
    parking.cache.supersede(keys_of([1] * 6000), 5000)
    assert [each for each in parking.cache if each.is_superseded] == [old]
    assert parking.evict_one() is old


def test_a_state_at_which_sessions_branch_is_not_superseded():
    parking = Parking()
    branch = parking.park([1] * 100)
    for _ in range(2):
        parking.cache.use(branch)
        parking.cache.supersede(keys_of([1] * 200), 100)
    assert not branch.is_superseded


def test_the_state_that_saves_least_for_its_bytes_goes_first_though_it_is_the_newest():
    parking = Parking()
    parking.park([1] * 2000)
    slight = parking.park([2] * 3)
    assert parking.evict_one() is slight


def test_a_state_is_worth_more_once_the_one_before_it_has_gone():
    parking = Parking()
    before, after = parking.park([1] * 2000, Reason.PROMPT_END), parking.park([1] * 2002)
    other = parking.park([2] * 40)
    parking.cache.evict(before)
    assert parking.evict_one() is other
    assert parking.evict_one() is after


def test_worth_fades_as_the_cache_turns_over_and_a_use_restores_it():
    parking = Parking(half_life_blocks=2)
    stale, used = parking.park([1] * 2000), parking.park([2] * 2000)
    for token in range(3, 30):
        parking.park([token] * 3)
    parking.cache.use(used)
    assert parking.evict_one() is stale
    assert parking.evict_one() is not used


def test_a_snapshot_that_is_wholly_in_use_is_passed_over_but_not_forgotten():
    parking = Parking()
    busy, idle = parking.park([1] * 3), parking.park([2] * 2000)
    assert parking.evict_one(set(idle.block_ids())) is idle
    assert parking.evict_one() is busy


def test_an_evicted_prefix_is_remembered_until_it_is_parked_again():
    parking, keys = Parking(), keys_of([1] * 200)
    parking.cache.evict(parking.park([1] * 100))
    assert parking.cache.match(keys, 199).num_evicted_tokens == 100
    parking.park([1] * 100)
    assert parking.cache.match(keys, 199).num_evicted_tokens == 0


def test_changes_leave_out_what_came_and_went_unreported():
    parking = Parking()
    first = parking.park([1])
    assert parking.cache.take_changes() == ([], [first])
    parking.cache.evict(parking.park([2]))
    parking.cache.evict(first)
    assert parking.cache.take_changes() == ([first.key], [])


@pytest.mark.parametrize(
    "length, checkpoints, interval, expected",
    [
        (1, [0, 1], 0, {}),
        (10, [0, 9, 10, 99], 0, {9: "prompt_end"}),
        (1000, [950, 100], 0, {100: "checkpoint", 950: "history_end", 999: "prompt_end"}),
        (1000, [400], 400, {400: "checkpoint", 800: "interval", 999: "prompt_end"}),
    ],
)
def test_cuts_lie_inside_the_prompt_and_before_its_last_token(
    length, checkpoints, interval, expected
):
    cuts = plan_cuts(length, checkpoints, interval)
    assert {position: reason.value for position, reason in cuts.items()} == expected


@pytest.mark.parametrize("length, step", [(200, None), (700, 256), (5000, 1024), (8000, 1024)])
def test_the_ladder_has_a_few_rungs_that_stay_put_as_a_prompt_grows(length, step):
    rungs = sorted(plan_cuts(length, [], 0, ladder_min_tokens=256))[:-1]
    assert rungs == (list(range(step, length, step)) if step else [])


def test_what_a_request_waits_for_goes_last_even_if_its_session_has_moved_on():
    parking = Parking()
    awaited, *others = (parking.park([number] * 100 * number) for number in (1, 2, 3))
    parking.cache.supersede(awaited.keys, 100)
    parking.cache.set_awaited({awaited.key, b"not parked"})
    parking.cache.supersede(awaited.keys, 100)
    assert parking.evict_one() in others
    parking.cache.set_awaited(())
    assert parking.evict_one() is awaited


def test_a_rung_takes_over_the_chance_of_the_evicted_end_until_its_session_goes_on():
    parking, tokens = Parking(), [1] * 650
    rung = parking.park(tokens[:640], Reason.INTERVAL)
    end = parking.park(tokens)
    other = parking.park([2] * 640, Reason.PROMPT_END)
    assert parking.evict_one(idle=set(end.blocks[1])) is end
    assert parking.evict_one() is other
    parking.cache.supersede(keys_of(tokens), 650)
    assert rung.chance == Reason.INTERVAL.chance


@pytest.mark.parametrize(
    ("length", "start", "spared"),
    [(1500, 1000, []), (1050, 1000, [1000]), (1500, 1499, [1000])],
    ids=["keeps a state near its end", "too short to keep one", "handed off"],
)
def test_a_turn_that_keeps_no_state_before_its_end_spares_the_last_one(length, start, spared):
    parking = Parking()
    earlier = [parking.park([1] * num_tokens) for num_tokens in (500, 1000)]
    cuts = plan_cuts(length, [], 0, near_end_min_tokens=256)
    RequestSnapshotState(keys_of([1] * length), cuts).supersede_earlier(parking.cache, start)
    assert [each.num_tokens for each in earlier if not each.is_superseded] == spared


@settings(max_examples=60, deadline=None)
@given(st.lists(prompts, max_size=10), st.integers(0, 3))
def test_a_parent_is_the_longest_parked_prefix_in_whatever_order_they_came(parked, num_evictions):
    parking = Parking()
    tokens_of = {parking.park(tokens): tokens for tokens in parked}
    for _ in range(min(num_evictions, len(tokens_of))):
        del tokens_of[parking.evict_one()]
    for snapshot, tokens in tokens_of.items():
        prefixes = [s for s, t in tokens_of.items() if t != tokens and t == tokens[: len(t)]]
        assert snapshot.parent is max(prefixes, key=lambda s: s.num_tokens, default=None)
        assert snapshot.children == {each for each in tokens_of if each.parent is snapshot}


def test_two_branches_of_an_old_session_do_not_outlast_a_newer_one_by_sharing_rows():
    parking = Parking(half_life_blocks=200)
    branches = [parking.park([1] * 6400 + [token] * 64) for token in (2, 3)]
    parking.park([4] * 6400)
    assert parking.evict_one() in branches
