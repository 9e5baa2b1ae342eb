from dataclasses import replace

import pytest
from aiohttp import web

from baton.bench.endpoint import Endpoint, Reply
from baton.bench.replay import TraceReplay, TurnResult
from baton.bench.summary import BenchTargets, summarise
from baton.bench.workload import synthetic_sessions

TARGETS = BenchTargets(60, 60)


def agents(num_sessions=1, num_turns=3, think_seconds=0):
    return synthetic_sessions(num_sessions, num_turns, 40, 20, 10, 5, think_seconds)


async def play(server, sessions, timeout_seconds=30, **options):
    async with Endpoint(server.url, "stand-in", timeout_seconds=timeout_seconds) as endpoint:
        replay = TraceReplay(endpoint, seed=1)
        await replay.run(sessions, **options)
    return replay.results, summarise(replay.results, replay.seconds, TARGETS)


async def test_each_prompt_carries_the_real_answer_to_the_last(server):
    await play(server, agents())
    first, second, third = (request["prompt"] for request in server.requests)
    assert [len(first), len(second), len(third)] == [60, 75, 90]
    assert second[:65] == first + server.answers[0]
    assert third[:80] == second + server.answers[1]


async def test_a_perfect_cache_scores_exactly_the_ideal(server):
    _, summary = await play(server, agents(2), concurrency=1)
    # The shared tokens once; then for each agent its input, and twice ten tokens and one.
    assert summary.reuse.num_ideal_computed_tokens == 40 + 2 * (20 + 2 * 11)
    assert summary.reuse.computed_over_ideal == 1
    assert summary.reuse.exact_prediction_share == 1
    assert (summary.moved_bytes, summary.moved_bytes_per_turn) == (3000, 500)
    assert summary.reuse.has_real_answers


async def test_what_a_plain_server_does_not_report_is_unknown_rather_than_zero(server):
    server.gives_ids = server.gives_reuse = False
    results, summary = await play(server, agents())
    assert [turn.num_output_tokens for turn in results] == [5, 5, 5]
    assert summary.moved_bytes is summary.reuse.computed_over_ideal is None
    assert summary.reuse.exact_prediction_share is None
    assert not summary.reuse.has_real_answers


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda: web.Response(status=500, body=b"broken\n\xff"), "HTTP 500: broken"),
        (lambda: b'data: {"choices": [{"text": "a"}]}\n\n', "ended before the answer"),
        (lambda: b'data: {"choices": [{"text": "a"}]}\n\ndata: [DONE]\n\n', "ended before"),
        (lambda: b'data: {"error": {"message": "worker lost"}}\n\n', "worker lost"),
        (lambda: b'data: {"choices": [{"finish_reason": "abort"}]}\n\n', "ended with abort"),
        (lambda: b'data: {"choices": [{"finish_reason": "stop"}]}\n\n', "was empty"),
        (lambda: b"data: <html>\n\n", "not a completion stream"),
        (lambda: b"data: [1]\n\n", "not a completion stream"),
    ],
)
async def test_a_broken_answer_fails_its_turn_alone(server, fault, error):
    server.faults = [None, fault()]
    results, summary = await play(server, agents())
    assert error in results[1].error
    assert (summary.num_turns, summary.num_failed, summary.num_good) == (3, 1, 2)


async def test_a_refused_turn_is_sent_again_a_few_times(server):
    def refusals(count):
        return [web.Response(status=429, headers={"retry-after": "0"}) for _ in range(count)]

    server.faults = [*refusals(2), None, *refusals(4)]
    results, summary = await play(server, agents())
    assert [(t.num_refusals, bool(t.error)) for t in results] == [(2, False), (4, True), (0, False)]
    assert server.requests[0] == server.requests[2]
    assert summary.num_refusals == 6


async def test_a_silent_server_times_out(server):
    server.delay_seconds = 60
    results, _ = await play(server, agents(1, 1), timeout_seconds=0.05)
    assert results[0].error == "no whole answer in 0.05 s"


async def test_concurrency_bounds_the_open_sessions(server):
    server.delay_seconds = 0.01
    results, _ = await play(server, agents(5, 2), concurrency=2)
    assert len(results) == 10
    assert server.most_open <= 2


async def test_turns_wait_for_their_start_and_their_pause(server):
    late = replace(agents(1, 2, think_seconds=0.06)[0], start_seconds=0.06)
    (first, second), _ = await play(server, [late])
    assert first.start_seconds > 0.05
    assert second.start_seconds - first.end_seconds > 0.05


def test_inter_token_time_is_per_token_when_chunks_hold_several():
    replay = TraceReplay(endpoint=None)
    refused = Reply(sent_at=replay.started_at, status=429, error="HTTP 429")
    arrivals = [(replay.started_at + at, n) for at, n in [(2.0, 1), (2.1, 1), (2.8, 3)]]
    reply = Reply(replay.started_at + 1, arrivals=arrivals, num_output_tokens=5)
    turn = replay.judge("agent", 0, agents()[0].turns[0], [refused, reply])
    times = turn.first_token_seconds, turn.inter_token_seconds, turn.longest_gap_seconds
    assert times == pytest.approx((2.0, 0.2, 0.7))


def test_goodput_counts_only_turns_within_both_targets():
    def turn(first, inter, **fields):
        timing = {"first_token_seconds": first, "inter_token_seconds": inter}
        return TurnResult("agent", 0, 0, 1, 100, **timing, **fields)

    turns = [
        turn(1.0, 0.1, num_cached_tokens=50, num_predicted_cached_tokens=50),
        turn(0.5, None, num_cached_tokens=49, num_predicted_cached_tokens=50),
        turn(1.5, 0.01),
        turn(0.1, 0.2),
        turn(None, None, error="HTTP 500"),
    ]
    summary = summarise(turns, 4, BenchTargets(1.0, 0.1))
    assert (summary.goodput_turns_per_second, summary.turns_per_second) == (0.5, 1)
    assert (summary.first_token_seconds.p50, summary.first_token_seconds.max) == (0.75, 1.5)
    assert (summary.reuse.exact_prediction_share, summary.reuse.num_predictions) == (0.5, 2)
    assert summary.reuse.num_computed_tokens == 301
