from hypothesis import given, settings
from hypothesis import strategies as st

from cluster_api.keys import PrefixKeys, pack_tokens
from router.prefix.index import POOL_PREFIX, SnapshotIndex
from tests.support.routing import Desk, snapshot, text

TRUNK = text(200)
PROMPTS = [TRUNK, TRUNK[:70] + text(130, 1), TRUNK[:128] + text(72, 2)]
PREFIXES = [p[:n] for p in PROMPTS for n in (1, 63, 64, 65, 100, 128, 129, 199, 200)]
EVENTS = st.tuples(
    st.sampled_from(["store", "store", "evict", "forget"]),
    st.sampled_from("abc"),
    st.sampled_from(PREFIXES),
)


def lengths(index, tokens, salt=""):
    found = index.lookup(PrefixKeys(pack_tokens(tokens), salt))
    return {holder: resumable.num_tokens for holder, resumable in found.items()}


@settings(max_examples=60, deadline=None)
@given(st.lists(EVENTS, max_size=40))
def test_events_in_any_order_leave_exactly_the_resumable_lengths(events):
    index, held = SnapshotIndex(), set()
    for kind, holder, tokens in events:
        if kind == "store":
            index.update(holder, [], [snapshot(tokens)])
            held.add((holder, tuple(tokens)))
        elif kind == "evict":
            index.update(holder, [snapshot(tokens).key], [])
            held.discard((holder, tuple(tokens)))
        else:
            index.forget(holder)
            held = {entry for entry in held if entry[0] != holder}
    assert len(index) == len(held)
    for prompt in PROMPTS:
        usable = sorted((len(t), h) for h, t in held if tuple(prompt[:-1][: len(t)]) == t)
        assert lengths(index, prompt) == {holder: length for length, holder in usable}
    for holder in "abc":
        index.forget(holder)
    assert not any(value for value in vars(index).values() if isinstance(value, dict))


def test_shared_rows_without_a_state_are_not_resumable():
    index = SnapshotIndex()
    index.update("a", [], [snapshot(TRUNK)])
    assert lengths(index, TRUNK[:190] + text(50, 1)) == {}


def test_another_salt_finds_nothing():
    index = SnapshotIndex()
    index.update("a", [], [snapshot(TRUNK[:10], "one"), snapshot(TRUNK[:128], "one")])
    assert lengths(index, TRUNK, "one") == {"a": 128}
    assert lengths(index, TRUNK, "two") == {}


def test_many_snapshots_under_one_anchor_are_all_found():
    index, prompts = SnapshotIndex(), [text(5 + i % 50, i) for i in range(300)]
    index.update("a", [], map(snapshot, prompts))
    assert all(lengths(index, [*prompt, 7]) == {"a": len(prompt)} for prompt in prompts)


def test_the_oldest_pool_hints_are_dropped():
    index = SnapshotIndex(max_pool_hints=2)
    index.update(POOL_PREFIX, [], [snapshot(TRUNK[:n]) for n in (10, 20, 10, 30)])
    assert [lengths(index, TRUNK[: n + 1])[POOL_PREFIX] for n in (10, 20, 30)] == [10, 10, 30]


def test_a_gap_in_reports_voids_a_workers_entries_until_it_lists_them_again():
    desk = Desk("d")
    desk.report("d", sequence=2, stored=[snapshot(TRUNK[:150])])
    assert not desk.commands["d"]
    desk.report("d", sequence=4)
    assert [command.WhichOneof("kind") for command in desk.commands["d"]] == ["resync"]
    assert lengths(desk.dispatcher.cluster.index, TRUNK) == {}
    hello = desk.fleet.workers["d"].hello
    desk.report("d", sequence=5, hello=hello, stored=[snapshot(TRUNK[:100])])
    assert lengths(desk.dispatcher.cluster.index, TRUNK) == {"d": 100}
    assert len(desk.commands["d"]) == 1


def test_a_restarted_worker_holds_nothing_but_its_pool_entries_remain():
    desk = Desk("d")
    desk.report("d", stored=[snapshot(TRUNK[:190])], pooled=[snapshot(TRUNK[:150])])
    desk.fleet.leave(desk.fleet.workers["d"])
    desk.join("d")
    plan = desk.ask(TRUNK).plan
    assert (plan.source.is_pool, plan.num_cached_tokens) == (True, 150)
    desk.report("d", unpooled=[snapshot(TRUNK[:150]).key])
    assert lengths(desk.dispatcher.cluster.index, TRUNK) == {}


def test_the_index_follows_a_snapshot_between_tiers():
    index, info = SnapshotIndex(), snapshot(TRUNK[:100])
    for is_on_host in (False, True, False):
        info.is_on_host = is_on_host
        index.update("a", [], [info])
        found = index.lookup(PrefixKeys(pack_tokens(TRUNK), ""))
        assert (list(found), index.find_on_host(found)) == (["a"], {"a"} if is_on_host else set())
