"""Measurements of lone requests. Each records as it goes, so that a time limit loses little."""

import asyncio
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.bench.endpoint import Endpoint, Reply
from baton.bench.workload import Session
from benchmarks.compare.sizes import Sizes
from benchmarks.compare.systems import System

Tokens = NDArray[np.uint32]
# Not one, which a system could answer without a handoff.
FEW_TOKENS = 3
_BRANCH_TOKENS = 130
_SETTLE_SECONDS = 0.1


@dataclass
class Row:
    """One system on one route, and what has been measured of it."""

    system: System
    endpoint: Endpoint
    sizes: Sizes
    sessions: Sequence[Session]
    index: int
    """Among its system's rows, which share a cache and so must not share text."""
    random: np.random.Generator
    samples: dict[str, list[float]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    def record(self, measure: str, value: float | None) -> None:
        if value is not None:
            self.samples.setdefault(measure, []).append(value)

    def draw(self, length: int) -> Tokens:
        return self.random.integers(32, 127, length, dtype=np.uint32)

    async def ask(self, prompt: Tokens, num_tokens: int = FEW_TOKENS) -> Reply:
        reply = await self.endpoint.complete(prompt, num_tokens)
        if reply.error or len(reply.token_ids) != num_tokens:
            raise RuntimeError(reply.error or f"{len(reply.token_ids)} of {num_tokens} tokens came")
        return reply

    async def ask_together(self, prompts: Iterable[Tokens], num_tokens: int) -> list[Reply]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.ask(prompt, num_tokens)) for prompt in prompts]
        return [task.result() for task in tasks]

    def next_turn(self, prompt: Tokens, reply: Reply, num_new_tokens: int) -> Tokens:
        answer = np.asarray(reply.token_ids, dtype=np.uint32)
        return np.concatenate([prompt, answer, self.draw(num_new_tokens)])


async def warm_up(row: Row) -> None:
    """Compiles kernels and opens connections. One fixed prompt shows if the systems agree."""
    fixed = np.random.default_rng(0).integers(32, 127, 200, dtype=np.uint32)
    row.details["fixed_answer"] = (await row.ask(fixed, 8)).token_ids
    prompt = row.draw(min(row.sizes.cold_tokens))
    for num_new_tokens in (*row.sizes.new_tokens, 0):
        prompt = row.next_turn(prompt, await row.ask(prompt, 8), num_new_tokens)
    await row.ask_together((row.draw(40 + 9 * i) for i in range(max(row.sizes.streams))), 8)


async def warm(row: Row) -> None:
    """A turn's first token, one turn at a time, after a long answer on a long history.

    Each repeat is a branch of one history, so that all the long answers are made in one batch.
    """
    sizes = row.sizes
    cases = list(product(sizes.new_tokens, range(sizes.repeats + 1)))
    for length in sizes.warm_tokens:
        history = row.draw(length - sizes.answer_tokens - _BRANCH_TOKENS)
        await row.ask(history)
        ends = (row.draw(_BRANCH_TOKENS - 13 * repeat % _BRANCH_TOKENS) for _, repeat in cases)
        prompts = [np.concatenate([history, end]) for end in ends]
        answers = await row.ask_together(prompts, sizes.answer_tokens)
        for (num_new, repeat), prompt, answer in zip(cases, prompts, answers, strict=True):
            await asyncio.sleep(_SETTLE_SECONDS)
            turn = row.next_turn(prompt, answer, num_new)
            reply = await row.ask(turn)
            if repeat:
                row.record(f"warm_ms/{length}/{num_new}", 1000 * reply.first_token_seconds)
            if repeat and row.system.reports_reuse:
                num_computed = len(turn) - (reply.num_cached_tokens or 0)
                row.record(f"warm_computed_tokens/{length}/{num_new}", num_computed)


async def chat(row: Row) -> None:
    """Turns as in `warm`, but as messages. A seeded checkpoint has a token for each letter.

    A turn's new tokens include its markup, so none can be smaller than that.
    """

    def message(role: str, length: int) -> dict[str, str]:
        letters = row.random.integers(ord("a"), ord("z"), length, dtype=np.uint8)
        return {"role": role, "content": letters.tobytes().decode()}

    async def say(messages: list[dict[str, str]], *added: dict[str, str]) -> Reply:
        messages += added
        reply = await row.endpoint.chat(messages, FEW_TOKENS)
        if reply.error or not reply.num_prompt_tokens:
            raise RuntimeError(reply.error or "the answer had no usage")
        return reply

    for length in row.sizes.warm_tokens:
        messages: list[dict[str, str]] = []
        first = await say(messages, message("user", length))
        second = await say(messages, message("assistant", 1), message("user", 1))
        least = (second.num_prompt_tokens or 0) - (first.num_prompt_tokens or 0)
        for num_new, repeat in product(row.sizes.new_tokens, range(row.sizes.repeats + 1)):
            await asyncio.sleep(_SETTLE_SECONDS)
            size = max(num_new, least)
            reply = await say(messages, message("assistant", 1), message("user", size - least + 1))
            if repeat:
                row.record(f"chat_ms/{length}/{size}", 1000 * reply.first_token_seconds)


async def delay(row: Row) -> None:
    """What a warm turn costs the streams that run beside it."""
    sizes, count = row.sizes, row.sizes.delayed_streams
    length = min(sizes.warm_tokens)
    answer = await row.ask(prompt := row.draw(length))
    replies = [Reply(time.perf_counter()) for _ in range(count)]
    async with asyncio.TaskGroup() as tasks:
        running = [
            tasks.create_task(row.endpoint.complete(row.draw(64), sizes.context_tokens // 4, reply))
            for reply in replies
        ]
        while not all(reply.arrivals or reply.ended_at for reply in replies):
            await asyncio.sleep(_SETTLE_SECONDS)
        for num_new, repeat in product(sizes.new_tokens, range(sizes.repeats + 1)):
            await asyncio.sleep(2 * _SETTLE_SECONDS)
            answer = await row.ask(prompt := row.next_turn(prompt, answer, num_new))
            if ended := [reply for reply in replies if reply.ended_at]:
                raise RuntimeError(f"a stream ended before the turns did. {ended[0].error}")
            if repeat:
                seconds = lost_seconds(replies, answer.sent_at, answer.ended_at)
                row.record(f"delay_ms/{count}/{length}/{num_new}", 1000 * seconds)
        for task in running:
            task.cancel()


def lost_seconds(replies: Sequence[Reply], since: float, until: float) -> float:
    """How far the median stream fell behind its usual pace in that time."""

    def lost(reply: Reply) -> float:
        times, counts = map(np.array, zip(*reply.arrivals, strict=True))
        gaps, is_within = np.diff(times), (times[1:] > since) & (times[1:] <= until)
        usual = np.median(gaps / counts[1:])
        return float((gaps - usual * counts[1:])[is_within].sum())

    return statistics.median(map(lost, replies))


async def cold(row: Row) -> None:
    for length in row.sizes.cold_tokens:
        for repeat in range(row.sizes.repeats + 1):
            await asyncio.sleep(_SETTLE_SECONDS)
            reply = await row.ask(row.draw(length))
            if repeat:
                row.record(f"cold_ms/{length}", 1000 * reply.first_token_seconds)


async def streams(row: Row) -> None:
    for count in row.sizes.streams:
        prompts = (row.draw(64) for _ in range(count))
        replies = await row.ask_together(prompts, row.sizes.stream_tokens)
        for seconds in inter_token_seconds(replies, row.sizes.repeats + 1)[1:]:
            row.record(f"inter_token_ms/{count}", 1000 * seconds)


def inter_token_seconds(replies: Sequence[Reply], num_slices: int) -> list[float]:
    """The median stream's, in equal slices of the time during which every stream ran."""
    start = max(reply.arrivals[0][0] for reply in replies)
    end = min(reply.arrivals[-1][0] for reply in replies)
    if end <= start:
        raise RuntimeError("one stream ended before another began: raise stream_tokens")

    def pace(reply: Reply, since: float, until: float) -> float:
        times, counts = zip(*reply.arrivals, strict=True)
        before, after = np.interp([since, until], times, np.cumsum(counts))
        return float((until - since) / (after - before))

    edges = pairwise(np.linspace(start, end, num_slices + 1))
    return [statistics.median(pace(reply, *edge) for reply in replies) for edge in edges]
