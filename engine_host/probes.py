"""Requests that a worker sends itself: the canary and the warm-up."""

import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

from cluster_api.keys import pack_tokens
from cluster_api.logprobs import NUM_ALTERNATIVES, compare_canaries
from cluster_api.proto.generation_pb2 import GenerateRequest, Output, Sampling
from cluster_api.proto.worker_pb2 import Canary, Hello, Submit

PROBE_PREFIX = "probe-"
_SALT = secrets.token_hex(16)
_CANARY_PROMPT_TOKENS = 24
_CANARY_ANSWER_TOKENS = 4
_ANSWER_TOKENS = 3


def canary_probe(hello: Hello, max_logprobs: int) -> Submit:
    """The same on every worker. It covers a prefill, decode steps and the sampler."""
    length = min(_CANARY_PROMPT_TOKENS, hello.max_tokens // 2)
    logprobs = NUM_ALTERNATIVES if max_logprobs < 0 else min(NUM_ALTERNATIVES, max_logprobs)
    greedy = Sampling(temperature=0, max_tokens=_CANARY_ANSWER_TOKENS, logprobs=logprobs)
    submit = _probe(length, greedy)
    submit.request.cache_salt = secrets.token_hex(16)
    return submit


def to_canary(outputs: Sequence[Output], ran_alone: bool = False) -> Canary:
    steps = [step for output in outputs for step in output.logprobs]
    return Canary(steps=steps, ran_alone=ran_alone)


def measure_canary(
    new_probe: Callable[[], Submit], run_round: Callable[[Sequence[Submit]], list[Output]]
) -> Canary:
    """The canary of an idle engine, with how much rounding alone moves it."""

    def run(*cuts: int) -> list[Canary]:
        """One batch, with a canary for each cut. 0 leaves the prompt whole."""
        probes = [new_probe() for _ in cuts]
        for probe, cut in zip(probes, cuts, strict=True):
            if 0 < cut < len(probe.request.packed_token_ids) // 4:
                probe.request.checkpoints.append(cut)
        outputs = run_round(probes)
        return [to_canary([o for o in outputs if o.request_id == p.attempt_id]) for p in probes]

    (first,) = run(0)
    repeats = [compare_canaries(first, other).rms_error for other in run(0) + run(0)]
    others = [compare_canaries(first, other).rms_error for other in run(3) + run(0, 1, 6, 13)]
    # A run that happened to round the same way says nothing of those that do not.
    errors = [error for error in repeats + others if 0 < error < float("inf")]
    first.is_repeatable, first.noise = not any(repeats), fmean(errors or [0.0])
    return first


def warm_up_rounds(hello: Hello, is_cpu: bool) -> Iterator[list[Submit]]:
    """Each round runs as one batch. Triton specialises on sizes of 1 and multiples of 16."""

    def fit(length: int) -> int:
        return max(2, min(length, hello.max_tokens - 2 * _ANSWER_TOKENS))

    def answer(length: int, prompt_seed: int, **sampling: Any) -> Submit:
        return _probe(fit(length), Sampling(max_tokens=_ANSWER_TOKENS, **sampling), prompt_seed)

    long = [] if is_cpu else [1025, hello.block_size + 70, hello.max_step_tokens + 130]
    for seed, length in enumerate([70] if is_cpu else [2, 18, 65, 70, 257, *long]):
        offered = answer(length, seed, temperature=0)
        offered.export_lease_id = offered.attempt_id
        offered.request.checkpoints.append(fit(length) // 2)
        yield [offered]
        yield [answer(length, seed, temperature=0, logprobs=1)]  # resumes at the checkpoint
    penalties = {"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1}
    kinds: list[dict[str, Any]] = [
        {"temperature": 1, "seed": 1},
        {"temperature": 0.7, "seed": 1, "top_p": 0.9},
        {"temperature": 0.7, "seed": 1, "top_k": 20, "min_p": 0.01, "logprobs": 5, **penalties},
        {"temperature": 0, "logit_bias": {40: 1.0}, "min_tokens": 2, "prompt_logprobs": 1},
        {"temperature": 0, "regex": "[a-z]{8}"},
    ]
    if not is_cpu:
        yield from ([answer(9, 100, **kind)] for kind in kinds)
        yield [answer(33, 200 + index, temperature=1, seed=index) for index in range(16)]
    yield [answer(9 + index, 300 + index, **kind) for index, kind in enumerate(kinds)]


def _probe(length: int, sampling: Sampling, seed: int = 0) -> Submit:
    sampling.ignore_eos = not sampling.regex
    tokens = random.Random(seed).choices(range(32, 127), k=length)
    request = GenerateRequest(
        packed_token_ids=pack_tokens(tokens),
        sampling=sampling,
        cache_salt=_SALT,
        priority=-(1 << 30),  # a worker with a long queue needs checking as much as any
    )
    return Submit(attempt_id=PROBE_PREFIX + secrets.token_hex(8), request=request, is_probe=True)
