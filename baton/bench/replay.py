"""Plays sessions against an endpoint, as agents would."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from baton.bench.endpoint import Endpoint, Reply
from baton.bench.texts import Texts
from baton.bench.workload import IdealCache, Session, WorkloadTurn

_MAX_RETRY_SECONDS = 60


@dataclass(frozen=True)
class TurnResult:
    session: str
    index: int
    start_seconds: float
    end_seconds: float
    num_prompt_tokens: int
    num_refusals: int = 0
    error: str = ""
    """A turn that failed has none of the fields below."""
    num_output_tokens: int = 0
    first_token_seconds: float | None = None
    """From the first attempt, so it includes waits after refusals."""
    inter_token_seconds: float | None = None
    """The mean over the answer."""
    longest_gap_seconds: float | None = None
    has_token_ids: bool = False
    num_ideal_cached_tokens: int = 0
    num_cached_tokens: int | None = None
    num_predicted_cached_tokens: int | None = None
    moved_bytes: int | None = None
    miss_reason: str = ""
    prefill_worker: str = ""
    decode_worker: str = ""
    placement_reason: str = ""


class TraceReplay:
    """One run, on one event loop. It owns the run's texts and the ideal cache that judges reuse.

    `results` has the turns that ended, and `unfinished` those that were cut short.
    """

    def __init__(self, endpoint: Endpoint, seed: int = 0, max_retries: int = 3) -> None:
        self.endpoint, self.seed, self.max_retries = endpoint, seed, max_retries
        self.results: list[TurnResult] = []
        self.unfinished: list[TurnResult] = []
        self.started_at, self.seconds = time.perf_counter(), 0.0
        self.texts, self._ideal = Texts(seed), IdealCache()

    async def run(
        self,
        sessions: Sequence[Session],
        concurrency: int | None = None,
        max_seconds: float | None = None,
    ) -> None:
        """A session starts at its time, or later if `concurrency` others are open."""
        self.started_at = time.perf_counter()
        places = asyncio.Semaphore(concurrency or len(sessions))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(max_seconds), asyncio.TaskGroup() as tasks:
                    for session in sorted(sessions, key=lambda each: each.start_seconds):
                        await asyncio.sleep(session.start_seconds - self._now())
                        await places.acquire()
                        task = tasks.create_task(self._play(session))
                        task.add_done_callback(lambda _: places.release())
        finally:
            self.seconds = self._now()

    def _now(self) -> float:
        return time.perf_counter() - self.started_at

    async def _play(self, session: Session) -> None:
        opened = self._now()
        for index, turn in enumerate(session.turns):
            await asyncio.sleep(
                max(turn.think_seconds, opened + turn.earliest_seconds - self._now())
            )
            attempts: list[Reply] = []
            try:
                await self._send(turn, attempts)
            except asyncio.CancelledError:
                self.unfinished.append(self._so_far(session.name, index, turn, attempts))
                raise
            if attempts[-1].token_ids:
                self.texts.record(turn.answer, attempts[-1].token_ids)
            self.results.append(self.judge(session.name, index, turn, attempts))

    async def _send(self, turn: WorkloadTurn, attempts: list[Reply]) -> None:
        prompt = self.texts.tokens(turn.prompt)
        while True:
            attempts.append(reply := Reply(time.perf_counter()))
            await self.endpoint.complete(prompt, turn.num_output_tokens, reply)
            if reply.status != 429 or len(attempts) > self.max_retries:
                return
            seconds = reply.count_in("retry-after")
            await asyncio.sleep(1 if seconds is None else min(seconds, _MAX_RETRY_SECONDS))

    def _so_far(
        self, session: str, index: int, turn: WorkloadTurn, attempts: list[Reply]
    ) -> TurnResult:
        """Its pace runs to the present, so that a stream which has stalled reads as slow."""
        sent_at, reply, now = attempts[0].sent_at, attempts[-1], time.perf_counter()
        first_at, num_first_tokens = reply.arrivals[0] if reply.arrivals else (now, 0)
        num_later_tokens = reply.num_output_tokens - num_first_tokens
        return TurnResult(
            session,
            index,
            start_seconds=sent_at - self.started_at,
            end_seconds=now - self.started_at,
            num_prompt_tokens=turn.num_prompt_tokens,
            num_refusals=sum(attempt.status == 429 for attempt in attempts),
            num_output_tokens=reply.num_output_tokens,
            first_token_seconds=first_at - sent_at if reply.arrivals else None,
            inter_token_seconds=(now - first_at) / num_later_tokens if num_later_tokens else None,
            **_placement(reply),
        )

    def judge(
        self, session: str, index: int, turn: WorkloadTurn, attempts: list[Reply]
    ) -> TurnResult:
        """The ideal cache remembers a turn that was answered."""
        sent_at, reply = attempts[0].sent_at, attempts[-1]
        start, end = sent_at - self.started_at, reply.ended_at - self.started_at
        num_refusals = sum(attempt.status == 429 for attempt in attempts)
        known = session, index, start, end, turn.num_prompt_tokens, num_refusals
        if reply.error:
            return TurnResult(*known, error=reply.error)
        times = [at for at, _ in reply.arrivals]
        num_later_tokens = reply.num_output_tokens - reply.arrivals[0][1]
        is_streamed = len(times) > 1 and num_later_tokens > 0
        return TurnResult(
            *known,
            num_output_tokens=reply.num_output_tokens,
            first_token_seconds=times[0] - sent_at,
            inter_token_seconds=(times[-1] - times[0]) / num_later_tokens if is_streamed else None,
            longest_gap_seconds=max((b - a for a, b in pairwise(times)), default=None),
            has_token_ids=bool(reply.token_ids),
            num_ideal_cached_tokens=self._ideal.serve(turn),
            num_cached_tokens=reply.num_cached_tokens,
            **_placement(reply),
        )


def _placement(reply: Reply) -> dict[str, Any]:
    return {
        "num_predicted_cached_tokens": reply.count_in("x-baton-predicted-cached-tokens"),
        "moved_bytes": reply.count_in("x-baton-moved-bytes"),
        "miss_reason": reply.headers.get("x-baton-miss-reason", ""),
        "prefill_worker": reply.headers.get("x-baton-prefill", ""),
        "decode_worker": reply.headers.get("x-baton-decode", ""),
        "placement_reason": reply.headers.get("x-baton-reason", ""),
    }
