"""What the router predicts, against what real engines then do."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import baton


def draw(length):
    return random.choices(range(32, 127), k=length)


def ask(cluster, prompt, route="auto"):
    """The reuse, which must be as predicted, and the four tokens of the answer."""
    body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    response = cluster.http.post(
        "/v1/completions", json={"model": cluster.model, **body}, headers={"x-baton-route": route}
    )
    result = response.raise_for_status().json()
    num_cached = result["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert int(response.headers["x-baton-predicted-cached-tokens"]) == num_cached
    return num_cached, result["choices"][0]["token_ids"]


def test_reuse_is_predicted_to_the_token_on_every_route(cluster):
    prompt = draw(300)
    cold, answer = ask(cluster, prompt, "disaggregated")
    assert cold == 0
    # An answer's last token was never fed. The prefill worker pulls the rest from the decoder.
    second = prompt + answer + draw(70)
    extended, answer = ask(cluster, second, "disaggregated")
    assert extended == 303
    assert ask(cluster, second + answer + draw(9))[0] == 377
    assert ask(cluster, prompt, "local")[0] == 299
    # Rows are there for 290 tokens, but the last state before them is the ladder's.
    assert ask(cluster, prompt[:290] + [20] * 40)[0] == 256


def test_requests_that_arrive_together_compute_a_new_prefix_once(cluster):
    shared, name = draw(1216), "baton_worker_computed_tokens_total"
    prompts = [[*shared, 40 + number, *draw(19)] for number in range(4)]
    before = cluster.metric(name, phase="prefill")
    with ThreadPoolExecutor(4) as threads:
        reused = threads.map(lambda prompt: ask(cluster, prompt)[0], prompts)
    assert sorted(reused) == [0, 1216, 1216, 1216]
    assert cluster.metric(name, phase="prefill") - before <= 1216 + 4 * 20


def test_the_simulator_takes_a_running_clusters_costs(cluster):
    small = "--scale=0.01", "--sessions=2", "--turns=2", "--policy=baton"
    run = baton("simulate", f"--url={cluster.url}", *small, "--json")
    assert run.returncode == 0, run.stderr
    (worker,), machine = cluster.workers("decode"), json.loads(run.stdout)["hardware"]["decode"]
    assert machine["state_bytes"] == worker["costs"]["state_bytes"] > 0
    assert machine["capacity_bytes"] == worker["capacity_bytes"]
