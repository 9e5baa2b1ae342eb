"""What the router predicts, against what real engines then do."""

import asyncio
import json

import numpy as np

from baton.bench.endpoint import Endpoint
from tests.support.cluster import baton

RANDOM = np.random.default_rng()


def draw(length):
    return RANDOM.integers(32, 127, length, dtype=np.uint32)


def reuse_of(reply):
    assert not reply.error
    assert reply.count_in("x-baton-predicted-cached-tokens") == reply.num_cached_tokens
    return reply.num_cached_tokens


async def test_reuse_is_predicted_to_the_token_on_every_route(cluster):
    async def ask(route, *parts):
        async with Endpoint(cluster.url, cluster.model, {"x-baton-route": route}) as endpoint:
            reply = await endpoint.complete(np.concatenate(parts).astype(np.uint32), 4)
        return reuse_of(reply), reply.token_ids

    prompt, step = draw(300), draw(70)
    cold, answer = await ask("disaggregated", prompt)
    assert cold == 0
    assert (await ask("local", prompt))[0] == 299
    # The answer's last token was never fed. A prefill worker pulls the rest from the decoder.
    extended, second = await ask("disaggregated", prompt, answer, step)
    assert extended == 303
    assert (await ask("auto", prompt, answer, step, second, draw(9)))[0] == 377
    # Rows are there for 290 tokens, but the last state before them is the ladder's.
    assert (await ask("auto", prompt[:290], draw(40)))[0] == 256


async def test_requests_that_arrive_together_compute_a_new_prefix_once(cluster):
    shared, name = draw(1216), "baton_worker_computed_tokens_total"
    before = cluster.metric(name, phase="prefill")
    async with Endpoint(cluster.url, cluster.model) as endpoint:
        prompts = [np.concatenate([shared, [40 + i], draw(19)]) for i in range(4)]
        replies = await asyncio.gather(*(endpoint.complete(prompt, 2) for prompt in prompts))
    assert sorted(map(reuse_of, replies)) == [0, 1216, 1216, 1216]
    assert cluster.metric(name, phase="prefill") - before <= 1216 + 4 * 20


def test_the_simulator_takes_a_running_clusters_costs(cluster):
    small = "--scale=0.01", "--sessions=2", "--turns=2", "--policy=baton"
    run = baton("simulate", f"--url={cluster.url}", *small, "--json")
    assert run.returncode == 0, run.stderr
    (worker,), machine = cluster.workers("decode"), json.loads(run.stdout)["hardware"]["decode"]
    assert machine["state_bytes"] == worker["costs"]["state_bytes"] > 0
    assert machine["capacity_bytes"] == worker["capacity_bytes"]
