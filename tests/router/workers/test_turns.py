"""A burst of jobs on one event loop, by a clock that only the jobs move."""

import asyncio
from collections import Counter
from functools import partial

import pytest

from router.workers.turns import TurnLimiter


class Jobs:
    def __init__(self, turn_seconds):
        self.now, self.turn, self.turn_of = 0, 0, {}
        self.limiter = TurnLimiter(turn_seconds, lambda: self.now)

    def work(self, name):
        self.now += 1
        self.turn_of[name] = self.turn
        if name == "bad":
            raise ValueError(name)

    def start(self, *names):
        return [asyncio.create_task(self.limiter.run(partial(self.work, n))) for n in names]

    async def count_turns(self, tasks):
        while not all(task.done() for task in tasks):
            await asyncio.sleep(0)
            self.turn += 1


@pytest.mark.parametrize(("turn_seconds", "sizes"), [(4, [4, 4, 2]), (100, [10])])
async def test_a_burst_is_spread_over_turns_in_its_order(turn_seconds, sizes):
    jobs = Jobs(turn_seconds)
    await jobs.count_turns(jobs.start(*range(10)))
    assert list(jobs.turn_of) == list(range(10))
    assert list(Counter(jobs.turn_of.values()).values()) == sizes


async def test_a_job_does_not_wait_while_the_loop_keeps_up():
    jobs = Jobs(turn_seconds=4)
    for number in range(20):
        with pytest.raises(StopIteration):
            jobs.limiter.run(partial(jobs.work, number)).send(None)
        await asyncio.sleep(0)
    assert len(jobs.turn_of) == 20


@pytest.mark.parametrize("names", [("bad", "a", "b"), ("a", "bad", "b")])
async def test_an_error_reaches_only_its_own_caller(names):
    results = await asyncio.gather(*Jobs(turn_seconds=1).start(*names), return_exceptions=True)
    assert [isinstance(each, ValueError) for each in results] == [n == "bad" for n in names]


async def test_the_job_of_a_cancelled_caller_never_runs():
    jobs = Jobs(turn_seconds=1)
    tasks = jobs.start("a", "b", "c", "d")
    await asyncio.sleep(0)
    tasks[2].cancel()
    await jobs.count_turns(tasks)
    assert list(jobs.turn_of) == ["a", "b", "d"]
