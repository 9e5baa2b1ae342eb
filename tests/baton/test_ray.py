import json
from contextlib import suppress

import httpx
import psutil

from tests.support.answers import assert_same, complete, prompt_of
from tests.support.cluster import SMALL_CACHE, START_SECONDS, Cluster, wait_for
from tests.support.own_network import in_own_network
from tests.support.ray_cluster import RayCluster

NUM_TOKENS = 100
# A node has room for one decode worker and for half of the prefill worker, whose ranks therefore
# span both. The router wants one decode worker more than there is room for.
SETTINGS = {
    "vllm_args": SMALL_CACHE,
    "prefill": {"vllm_args": ["--tensor-parallel-size=2", "--distributed-executor-backend=ray"]},
    "decode": {"count": 2},
    "ray": {"prefill_resources": {"prefill": 1}, "decode_resources": {"decode": 1}},
    "autoscale": {"enabled": True, "max_prefill": 1, "min_decode": 3, "max_decode": 3},
}


def decoders_on(ray, node, cluster):
    pids = {process.pid for process in ray.processes(node)}
    return [worker for worker in cluster.workers("decode") if worker["pid"] in pids]


def wait_to_hear(cluster, news):
    wait_for(lambda: news in cluster.launcher.log.read_text(), 120, news)


def count_failovers(cluster):
    with suppress(httpx.TransportError):  # the prefill worker, which lost a rank, is ending
        return cluster.metric("baton_failovers_total")


def stream(cluster, prompt, num_tokens):
    body = {"model": cluster.model, "prompt": prompt, "max_tokens": num_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True, "stream": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as response:
        yield response.headers["x-baton-decode"]
        for line in response.iter_lines():
            if line.startswith("data: {"):
                yield from json.loads(line[6:])["choices"][0]["token_ids"]


@in_own_network
def test_two_nodes_serve_and_keep_serving_when_one_is_killed(tmp_path):
    """The nodes only declare their GPUs: the ranks compute on the CPU, and talk over gloo."""
    prompt, path = prompt_of(300), tmp_path / "settings.json"
    path.write_text(json.dumps(SETTINGS))
    with RayCluster() as ray:
        head, second = (ray.add_node(2, gpus=2, prefill=1, decode=1) for _ in range(2))
        with Cluster(tmp_path, f"--ray={ray.address}", f"--config={path}") as cluster:
            for node in (head, second):
                titles = [" ".join(process.cmdline()) for process in ray.processes(node)]
                assert sum("RayWorkerProc" in title for title in titles) == 1, titles
            (doomed,) = decoders_on(ray, second, cluster)
            expected = complete(cluster, prompt, "local")
            moved = complete(cluster, prompt, "disaggregated")
            assert_same(moved, expected)
            assert moved.moved_bytes > 0
            wait_to_hear(cluster, "Adding decode-2: the router wants 3")
            wait_to_hear(cluster, "decode-2 is waiting for Ray")

            streams = []
            while not streams or next(streams[-1]) != doomed["id"]:
                assert len(streams) < 20, "no request was placed on the second node"
                streams.append(stream(cluster, prompt_of(40, len(streams)), NUM_TOKENS))
            before = next(streams[-1])
            ray.kill(second)
            tokens = [before, *streams[-1]]
            for one in streams:
                one.close()
            assert wait_for(lambda: count_failovers(cluster)) >= 1

            third = ray.add_node(2, gpus=2, decode=2)
            wait_to_hear(cluster, "Restarting after an exit: prefill-0")
            whole = complete(cluster, prompt_of(40, len(streams) - 1), max_tokens=NUM_TOKENS)
            assert tokens == whole.tokens
            assert_same(complete(cluster, prompt), expected)
            wait_for(
                lambda: len(decoders_on(ray, third, cluster)) == 2,
                START_SECONDS,
                "two more workers",
            )
            names = {worker["id"][:-9] for worker in decoders_on(ray, third, cluster)}
            assert names == {doomed["id"][:-9], "decode-2"}
            pids = [worker["pid"] for worker in cluster.workers()]
        assert cluster.launcher.process.returncode == 0
        wait_for(lambda: not any(map(psutil.pid_exists, pids)), what="the workers to end")
