"""Whether a cluster gives the same answer however a prompt reaches its decode worker."""

import random
import secrets
from dataclasses import dataclass
from typing import Any

from baton.client import GatewayClient

_NUM_ALTERNATIVES = 5


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    logprobs: list[float]
    alternatives: list[dict[int, float]]
    num_cached_tokens: int
    prefill_worker: str
    decode_worker: str
    moved_bytes: int
    miss_reason: str


@dataclass(frozen=True)
class Comparison:
    path: str
    num_prompt_tokens: int
    num_cached_tokens: int
    num_equal_tokens: int
    max_logprob_error: float
    problem: str
    """Empty if it passed."""


def ask(
    client: GatewayClient, model: str, prompt: list[int], route: str, salt: str, num_tokens: int
) -> Answer:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": num_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": _NUM_ALTERNATIVES,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "cache_salt": salt,
    }
    response = client.send("POST", "/v1/completions", json=body, headers={"x-baton-route": route})
    result: dict[str, Any] = response.json()
    choice = result["choices"][0]
    return Answer(
        choice["token_ids"],
        choice["logprobs"]["token_logprobs"],
        [
            {int(name.removeprefix("token_id:")): value for name, value in step.items()}
            for step in choice["logprobs"]["top_logprobs"]
        ],
        (result["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        response.headers["x-baton-prefill"],
        response.headers["x-baton-decode"],
        int(response.headers["x-baton-moved-bytes"]),
        response.headers["x-baton-miss-reason"],
    )


def differ(expected: Answer, actual: Answer, tolerance: float) -> tuple[int, float, str]:
    """The tokens that agree, the largest logprob error among them, and what is wrong.

    Where the two best tokens are within the tolerance, rounding may pick either. The answers then
    part for a good reason, and the comparison ends there.
    """
    num_equal, worst = 0, 0.0
    for step, (want, got) in enumerate(zip(expected.token_ids, actual.token_ids, strict=True)):
        reference = expected.alternatives[step].get(got, float("-inf"))
        if expected.logprobs[step] - reference > tolerance:
            return num_equal, worst, f"token {step} is {got}, not {want}"
        error = abs(reference - actual.logprobs[step])
        if not error <= tolerance:
            return num_equal, error, f"the logprob of token {step} is off by {error:.2g}"
        worst = max(worst, error)
        if want != got:
            break
        num_equal += 1
    return num_equal, worst, ""


def lengths_around_block_edges(block_sizes: set[int], max_tokens: int) -> list[int]:
    """A prefill stops one token short, so B + 1 is the prompt whose snapshot ends a block."""
    edges = {n for size in block_sizes for n in (size - 1, size, size + 1, size + 2, 2 * size + 1)}
    return sorted(length for length in {1, 2, 65, *edges} if length <= max_tokens)


def check_length(
    client: GatewayClient,
    model: str,
    length: int,
    can_split: bool,
    tolerance: float,
    num_tokens: int,
) -> list[Comparison]:
    """Each path's answer beside a cold local one. Fresh salts keep the cold runs cold."""
    generator = random.Random(length)
    prompt = generator.choices(range(32, 127), k=length)

    def run(tokens: list[int], route: str, salt: str | None = None) -> Answer:
        return ask(client, model, tokens, route, salt or secrets.token_hex(8), num_tokens)

    def compare(path: str, tokens: list[int], cold: Answer, got: Answer, fault: str) -> Comparison:
        num_equal, worst, problem = differ(cold, got, tolerance)
        if got.miss_reason == "pull_failed":
            # The answer is right all the same, which would hide a broken transport.
            fault = "its transfer failed, and it was computed again"
        return Comparison(
            path, len(tokens), got.num_cached_tokens, num_equal, worst, problem or fault
        )

    cold, salt, results = run(prompt, "local"), secrets.token_hex(8), []
    first = run(prompt, "disaggregated", salt)
    if can_split:
        is_split = first.moved_bytes > 0 or length == 1
        results.append(
            compare("disaggregated", prompt, cold, first, "" if is_split else "ran locally")
        )
    again = run(prompt, "auto", salt)
    fault = "" if again.num_cached_tokens >= length - 1 else "was computed again"
    results.append(compare("cached", prompt, cold, again, fault))

    longer = prompt + first.token_ids + generator.choices(range(32, 127), k=20)
    turn = run(longer, "disaggregated", salt)
    # Not the answer too: a router may compute that again rather than wait for a busy worker.
    fault = "" if turn.num_cached_tokens >= length - 1 else "was computed again"
    results.append(compare("next turn", longer, run(longer, "local"), turn, fault))
    return results
