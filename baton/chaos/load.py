"""Short agent sessions, answered once in peace and then over and over."""

import random
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any

import httpx

from baton.chaos.streams import RecordedStream, find_difference
from cluster_api.errors import UserError

NUM_TURNS = 4
NUM_CLIENTS = 12
# So many idle sessions outgrow the caches, and come back from the host tier or the pool.
_SESSIONS_PER_CLIENT = 3
_HUNG_SECONDS = 90
_ABANDONED_SHARE = 0.03
_ROUTES = ("auto", "auto", "disaggregated", "local")

SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]},
    "minItems": 50,
}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0, "ignore_eos": True},
    "seeded": {"temperature": 0.9, "ignore_eos": True, **PENALTIES},
    "schema": {"temperature": 1, "structured_outputs": {"json": SCHEMA}},
}


@dataclass(frozen=True)
class ChaosTurn:
    body: dict[str, Any]
    expected: RecordedStream


@dataclass(frozen=True)
class ChaosOutcome:
    started_at: float
    ended_at: float
    num_tokens: int
    pause_seconds: float
    error: str
    difference: str


class ChaosLoad:
    """Owns recorded sessions, and the client threads that replay them and compare the answers.

    Call `record` before `running`. From then on the sessions do not change, and the clients only
    append to `outcomes`.
    """

    def __init__(self, url: str, model: str, seed: int, tolerance: float, is_exact: bool) -> None:
        """Without `is_exact`, rounding would change sampled tokens, so all answers are greedy."""
        self._http = httpx.Client(base_url=url, timeout=_HUNG_SECONDS, trust_env=False)
        self._model, self._seed, self._tolerance = model, seed, tolerance
        self._samplings = list(SAMPLINGS.values()) if is_exact else [SAMPLINGS["greedy"]]
        self._sessions: list[list[ChaosTurn]] = []
        self._numbers, self._stopping = count(), threading.Event()
        self.outcomes: list[ChaosOutcome] = []

    def record(self, num_sessions: int) -> None:
        """The undisturbed run: each turn is computed cold, by one worker."""
        with ThreadPoolExecutor(NUM_CLIENTS) as threads:
            self._sessions = list(threads.map(self._record_session, range(num_sessions)))

    @contextmanager
    def running(self) -> Iterator[None]:
        clients = [threading.Thread(target=self._replay, daemon=True) for _ in range(NUM_CLIENTS)]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            self._stopping.set()
        for client in clients:
            client.join()

    def _record_session(self, index: int) -> list[ChaosTurn]:
        generator, turns = random.Random(f"{self._seed}-{index}"), []
        sampling = self._samplings[index % len(self._samplings)]
        prompt = generator.choices(range(32, 127), k=generator.randint(30, 130))
        for _ in range(NUM_TURNS):
            body = {"model": self._model, "prompt": prompt, "logprobs": 2, **sampling}
            body["seed"] = generator.getrandbits(31)
            body["max_tokens"] = generator.choice((2, 4, 8, 8, 12, 32))
            cold = RecordedStream().read(
                self._http, body | {"cache_salt": secrets.token_hex(8)}, "local"
            )
            if cold.error:
                raise UserError(f"a request failed before any fault: {cold.error}")
            turns.append(ChaosTurn(body, cold))
            step = generator.choices(range(32, 127), k=generator.randint(1, 30))
            prompt = prompt + cold.tokens + step
        return turns

    def _replay(self) -> None:
        sessions = cycle([self._take_turns() for _ in range(_SESSIONS_PER_CLIENT)])
        while not self._stopping.is_set():
            next(next(sessions))

    def _take_turns(self) -> Iterator[None]:
        """One session after another, a turn at a time."""
        for number in self._numbers:
            generator, salt = random.Random(f"{self._seed}/{number}"), secrets.token_hex(8)
            for turn in self._sessions[number % len(self._sessions)]:
                stream = RecordedStream(is_abandoned=generator.random() < _ABANDONED_SHARE)
                self._ask(turn, stream, salt, generator.choice(_ROUTES))
                yield

    def _ask(self, turn: ChaosTurn, stream: RecordedStream, salt: str, route: str) -> None:
        started_at, difference = time.monotonic(), ""
        try:
            stream.read(self._http, turn.body | {"cache_salt": salt}, route)
            is_greedy = not turn.body["temperature"]
            difference = find_difference(turn.expected, stream, self._tolerance, is_greedy)
        except (LookupError, TypeError, ValueError) as error:
            stream.error = f"the answer is malformed: {error!r}"
        timing = started_at, time.monotonic(), len(stream.tokens), stream.longest_pause_seconds
        self.outcomes.append(ChaosOutcome(*timing, stream.error, difference))
