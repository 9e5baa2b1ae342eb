"""Asking a cluster for tokens, and holding one answer to another."""

import random
import secrets
from dataclasses import dataclass

import pytest


@dataclass
class Answer:
    tokens: list
    logprobs: list
    cached: int
    headers: dict

    @property
    def moved_bytes(self):
        return int(self.headers["x-baton-moved-bytes"])


def prompt_of(length, seed=0):
    return random.Random(f"{length}-{seed}").choices(range(32, 127), k=length)


def fresh_salt():
    return secrets.token_hex(8)


def complete(cluster, prompt, route="auto", salt=None, **fields):
    """Greedy, and cold unless given a salt that was used before."""
    body = {
        "model": cluster.model,
        "prompt": prompt,
        "max_tokens": 8,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
        "cache_salt": salt or fresh_salt(),
        **fields,
    }
    response = cluster.http.post("/v1/completions", json=body, headers={"x-baton-route": route})
    assert response.status_code == 200, response.text
    choice, usage = response.json()["choices"][0], response.json()["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    logprobs = choice["logprobs"]["token_logprobs"]
    return Answer(choice["token_ids"], logprobs, cached, response.headers)


def assert_same(actual, expected):
    assert actual.tokens == expected.tokens
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
