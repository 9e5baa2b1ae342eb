"""The prompts of `baton verify`, and the requests that send each down every path."""

import random
import secrets
from dataclasses import dataclass
from typing import Any

from baton.client import GatewayClient
from cluster_api.logprobs import NUM_ALTERNATIVES, Difference, TokenLogprobs, compare_logprobs
from cluster_api.state_writes import NEAR_END_SHARE

NUM_ANSWER_TOKENS = 12
STATE_PROMPT_TOKENS = 65
_TOKEN_IDS = range(32, 127)
# Without a handoff, a GPU keeps one state of a prompt, before its end by up to this many tokens and
# `NEAR_END_SHARE` of it.
_NEAR_END_TOKENS = 144
# A cut this early moves every later chunk edge, and leaves next to nothing to resume.
_CONTROL_CUT = 3


@dataclass(frozen=True)
class Case:
    length: int
    seed: int = 0
    is_state_probe: bool = False
    """One token over and over, then another. Attention finds alike rows wherever it looks, so it
    amplifies little rounding, while the KDA states hold as much as ever."""


@dataclass(frozen=True)
class CaseAnswer:
    steps: list[TokenLogprobs]
    num_cached_tokens: int
    moved_bytes: int
    miss_reason: str


@dataclass(frozen=True)
class PathResult:
    """One path's answer beside a cold local one."""

    path: str
    num_prompt_tokens: int
    num_cached_tokens: int
    difference: Difference
    fault: str = ""
    """What went wrong on the way, whatever the numbers."""
    control_error: float = 0.0
    """Its RMS error against the control. On a sound path, that is like the cold answer's."""


@dataclass(frozen=True)
class CaseResult:
    case: Case
    paths: list[PathResult]
    noise: float
    """The RMS error of the control: a local run in other chunks. 0 if there was none."""


PULL_FAILED = "its transfer failed, and it was computed again"


def lengths_around_block_edges(block_sizes: set[int], max_tokens: int) -> list[int]:
    """A prefill stops one token short, so B + 1 is the prompt whose snapshot ends a block."""
    edges = {n for size in block_sizes for n in (size - 1, size, size + 1, size + 2, 2 * size + 1)}
    return sorted(length for length in {1, 2, 65, *edges} if length <= max_tokens)


@dataclass(frozen=True)
class CaseRunner:
    """Runs one case on every path. It keeps nothing between cases, so threads may share it."""

    client: GatewayClient
    model: str
    can_split: bool
    measures_noise: bool
    """Adds the control, and forces the answer's tokens so that no tie ends a comparison."""

    def __call__(self, case: Case) -> CaseResult:
        generator = random.Random(f"{case.length}-{case.seed}")
        repeated, last, forced = generator.sample(_TOKEN_IDS, 3)
        prompt = generator.choices(_TOKEN_IDS, k=case.length)
        if case.is_state_probe:
            prompt = [repeated] * (case.length - 1) + [last]
        fields = {"logit_bias": {forced: 100}} if self.measures_noise else {}

        def run(tokens: list[int], route: str, salt: str = "", **more: Any) -> CaseAnswer:
            """A fresh salt keeps a cold run cold."""
            return self._ask(tokens, route, salt or secrets.token_hex(8), fields | more)

        def run_locally(*cuts: int) -> CaseAnswer:
            salt = secrets.token_hex(8)
            for cut in filter(None, cuts):
                run(prompt[:cut], "local", salt, max_tokens=1)
            return run(prompt, "local", salt)

        # A handoff feeds the last token alone, which rounds differently from one whole pass.
        last_cut = case.length - 1 if self.measures_noise else 0
        cold, control = run_locally(last_cut), None
        if self.measures_noise and case.length > _CONTROL_CUT + 1:
            control = run_locally(_CONTROL_CUT, last_cut)
        is_exact = self.can_split or not self.measures_noise
        margin = _NEAR_END_TOKENS + int(case.length * NEAR_END_SHARE)
        num_resumable = case.length - (1 if is_exact else margin)

        def unless_resumed(answer: CaseAnswer) -> str:
            # Not the answer too: a router may compute that again rather than wait for a worker.
            return "" if answer.num_cached_tokens >= num_resumable else "was computed again"

        salt, paths = secrets.token_hex(8), []
        first = run(prompt, "disaggregated", salt)
        if self.can_split:
            fault = "" if first.moved_bytes > 0 or case.length == 1 else "ran locally"
            paths.append(_compare("disaggregated", case.length, first, cold, control, fault))
        again = run(prompt, "auto", salt)
        paths.append(_compare("cached", case.length, again, cold, control, unless_resumed(again)))
        if not case.is_state_probe:
            answer = [step.token_id for step in first.steps]
            longer = prompt + answer + generator.choices(_TOKEN_IDS, k=20)
            turn, whole = run(longer, "disaggregated", salt), run(longer, "local")
            paths.append(
                _compare("next turn", len(longer), turn, whole, None, unless_resumed(turn))
            )
        return CaseResult(case, paths, _control_error(cold, control))

    def _ask(self, prompt: list[int], route: str, salt: str, fields: dict[str, Any]) -> CaseAnswer:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": NUM_ANSWER_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": NUM_ALTERNATIVES if self.measures_noise else 5,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": salt,
            **fields,
        }
        headers = {"x-baton-route": route}
        response = self.client.send("POST", "/v1/completions", json=body, headers=headers)
        result: dict[str, Any] = response.json()
        choice = result["choices"][0]
        steps = [
            TokenLogprobs(token, {int(k.removeprefix("token_id:")): v for k, v in listed.items()})
            for token, listed in zip(
                choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True
            )
        ]
        return CaseAnswer(
            steps,
            (result["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
            int(response.headers["x-baton-moved-bytes"]),
            response.headers["x-baton-miss-reason"],
        )


def _control_error(answer: CaseAnswer, control: CaseAnswer | None) -> float:
    return compare_logprobs(control.steps, answer.steps).rms_error if control else 0.0


def _compare(
    path: str,
    length: int,
    got: CaseAnswer,
    cold: CaseAnswer,
    control: CaseAnswer | None,
    fault: str,
) -> PathResult:
    if got.miss_reason == "pull_failed":
        fault = PULL_FAILED  # the answer is right all the same, which would hide it
    difference, error = compare_logprobs(cold.steps, got.steps), _control_error(got, control)
    return PathResult(path, length, got.num_cached_tokens, difference, fault, error)
