import json

import psutil

from tests.support.answers import assert_same, complete, prompt_of
from tests.support.cluster import Cluster, wait_for
from tests.support.own_network import in_own_network
from tests.support.ray_cluster import RayCluster

SMALL = "--", "--kv-cache-memory-bytes=268435456"


def ray_up(folder, ray, *arguments):
    return Cluster(folder, f"--ray={ray.address}", *arguments, *SMALL)


def workers_on(ray, node, cluster):
    pids = {process.pid for process in ray.processes(node)}
    return [worker for worker in cluster.workers() if worker["pid"] in pids]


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
    prompt = prompt_of(300)
    with RayCluster() as ray:
        head, second = ray.add_node(2, front=1, decode=1), ray.add_node(1, decode=1)
        pinned = '--set=ray={"prefill_resources": {"front": 1}, "decode_resources": {"decode": 1}}'
        with ray_up(tmp_path, ray, "--decode=2", pinned) as cluster:
            assert {w["role"] for w in workers_on(ray, head, cluster)} == {"prefill", "decode"}
            (doomed,) = workers_on(ray, second, cluster)
            expected = complete(cluster, prompt, "local", max_tokens=200)
            moved = complete(cluster, prompt, "disaggregated", max_tokens=200)
            assert_same(moved, expected)
            assert moved.moved_bytes > 0

            streams = []
            while not streams or next(streams[-1]) != doomed["id"]:
                assert len(streams) < 20, "no request was placed on the second node"
                streams.append(stream(cluster, prompt_of(300, len(streams)), 400))
            before = next(streams[-1])
            ray.kill(second)
            whole = complete(cluster, prompt_of(300, len(streams) - 1), max_tokens=400)
            assert [before, *streams[-1]] == whole.tokens
            for one in streams:
                one.close()
            assert_same(complete(cluster, prompt, "disaggregated", max_tokens=200), expected)
            assert len(cluster.workers("decode")) == 1

            third = ray.add_node(1, decode=1)
            (heir,) = wait_for(lambda: workers_on(ray, third, cluster), 150, "a restart")
            assert heir["role"] == "decode"
            assert heir["id"] != doomed["id"]
            pids = [worker["pid"] for worker in cluster.workers()]
        assert cluster.launcher.process.returncode == 0
        wait_for(lambda: not any(map(psutil.pid_exists, pids)), what="the workers to end")


@in_own_network
def test_an_engine_wider_than_a_node_runs_on_vllms_ray_executor(tmp_path):
    """The nodes only declare their GPUs: the ranks compute on the CPU, and talk over gloo."""
    with RayCluster() as ray:
        nodes = [ray.add_node(1, gpus=1), ray.add_node(1, gpus=1)]
        wide = "--set=decode.vllm_args=" + json.dumps(["--tensor-parallel-size=2"])
        with ray_up(tmp_path, ray, "--prefill=0", wide) as cluster:
            for node in nodes:
                titles = [" ".join(process.cmdline()) for process in ray.processes(node)]
                assert sum("RayWorkerProc" in title for title in titles) == 1, titles
            assert len(complete(cluster, prompt_of(300)).tokens) == 8
