"""The CPU runner's sampler, through a handoff."""

import json
import re

import pytest

from tests.support.answers import assert_same, complete, prompt_of

PROMPT = prompt_of(40)


def split(cluster, **fields):
    return complete(cluster, PROMPT, "disaggregated", **fields)


def test_a_seed_fixes_the_answer_on_any_route(cluster):
    sampled = {"temperature": 1.0, "top_p": 0.95, "top_k": 50, "max_tokens": 16}
    first = split(cluster, seed=7, **sampled)
    assert_same(first, complete(cluster, PROMPT, "local", seed=7, **sampled))
    assert split(cluster, seed=8, **sampled).tokens != first.tokens


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_the_narrowest_filter_is_greedy(cluster, narrow):
    assert split(cluster, temperature=1.0, **narrow).tokens == split(cluster).tokens


def test_logit_bias_and_penalties_move_the_choice(cluster):
    bias = {"logit_bias": {"65": 100, "66": 100, "67": 100}, "max_tokens": 60}
    assert split(cluster, logit_bias={"65": 100}).tokens == [65] * 8
    plain, even = split(cluster, **bias), split(cluster, frequency_penalty=2.0, **bias)
    assert plain.tokens != even.tokens
    assert all(17 <= even.tokens.count(token) <= 23 for token in (65, 66, 67))


def test_prompt_logprobs_equal_those_of_generating_the_same_tokens(cluster):
    answer = split(cluster)
    scored = complete(cluster, PROMPT + answer.tokens, max_tokens=1, echo=True)
    assert scored.logprobs[len(PROMPT) : -1] == pytest.approx(answer.logprobs, abs=1e-4)


def test_grammars_hold(cluster):
    def text(**grammar):
        tokens = split(cluster, structured_outputs=grammar, max_tokens=60, ignore_eos=False).tokens
        return bytes(token for token in tokens if token < 256).decode()

    assert re.fullmatch(r"\d{3}-[a-c]{2}", text(regex=r"[0-9]{3}-[a-c]{2}"))
    assert json.loads(text(json={"enum": [{"ok": True}, {"ok": False}]})).keys() == {"ok"}
