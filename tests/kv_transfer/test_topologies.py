"""K3's recipe in small, on real engines: TP2 prefill into data-parallel TP1 decode."""

import queue
import secrets
import signal
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import grpc
import pytest

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.router_pb2 import GetClusterRequest
from cluster_api.proto.router_pb2_grpc import RouterStub
from cluster_api.proto.worker_pb2_grpc import WorkerStub
from tests.support.answers import assert_same, fresh_salt, prompt_of
from tests.support.cluster import HOST, START_SECONDS, component, free_port, wait_for
from tests.support.rig import key_of
from tests.support.store import free_store_address, names_in, running_store

pytestmark = pytest.mark.engine

SMALL = "--max-model-len=4096", f"--kv-cache-memory-bytes={200 << 20}"
# With one OpenMP thread a fork is safe, and spares each rank an import of vLLM.
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


@contextmanager
def cluster_of(folder, store, workers):
    """A router and workers, with no gateway. `workers` maps names to a role and vLLM's flags."""
    with ExitStack() as stack:
        ports, router_port, children = {name: free_port() for name in workers}, free_port(), {}
        for name, (role, *flags) in workers.items():
            own = f"--port={ports[name]}", f"--name={name}", f"--set=pool.address={store}"
            children[name] = stack.enter_context(
                component(folder, name, role, *own, "--", *SMALL, *flags, environment=FORK)
            )
        addresses = (f"--worker={HOST}:{port}" for port in ports.values())
        stack.enter_context(
            component(folder, "router", "router", f"--port={router_port}", *addresses)
        )
        stub = RouterStub(stack.enter_context(grpc.insecure_channel(f"{HOST}:{router_port}")))

        def statuses():
            for child in children.values():
                assert not child.has_exited, child.log.read_text()[-3000:]
            cluster = stub.GetCluster(GetClusterRequest(), wait_for_ready=True, timeout=60)
            ready = [worker for worker in cluster.workers if worker.state == "ready"]
            return ready if len(ready) == len(workers) else None

        ready = wait_for(statuses, START_SECONDS, "the workers")
        yield SimpleNamespace(stub=stub, workers=ready, children=children, stop=stack.close)


def start(cluster, prompt, route, salt=None, max_tokens=6):
    sampling = pb.Sampling(max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=0)
    request = pb.GenerateRequest(
        token_ids=prompt, route=route, cache_salt=salt or secrets.token_hex(8), sampling=sampling
    )
    return cluster.stub.Generate(request, timeout=120)


def collect(call):
    answer = SimpleNamespace(tokens=[], logprobs=[])
    for output in call:
        answer.tokens += output.token_ids
        answer.logprobs += [step.values[0] for step in output.logprobs]
        for name in ("reuse", "placement"):
            if output.HasField(name):
                setattr(answer, name, getattr(output, name))
    return answer


def generate(*arguments, **options):
    return collect(start(*arguments, **options))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    address = free_store_address()
    with running_store(tmp_path_factory.mktemp("store"), address):
        yield address


def two_ranks(*flags):
    group = "--data-parallel-size=2", f"--data-parallel-rpc-port={free_port()}", *flags
    return {f"rank{n}": ("decode", *group, f"--data-parallel-rank={n}") for n in range(2)}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, store):
    workers = two_ranks() | {"prefill": ("prefill", "--tensor-parallel-size=2")}
    with cluster_of(tmp_path_factory.mktemp("recipe"), store, workers) as cluster:
        yield cluster


def test_tp2_into_tp1_equals_one_engine_around_both_block_sizes(recipe):
    small, large = sorted({worker.block_size for worker in recipe.workers})
    for length in (2, small + 1, large + 2):
        split = generate(recipe, prompt_of(length), pb.ROUTE_DISAGGREGATED)
        assert split.placement.prefill_worker.startswith("prefill")
        assert split.reuse.miss_reason == "new_tokens"
        assert split.reuse.moved_bytes > 0
        assert_same(split, generate(recipe, prompt_of(length), pb.ROUTE_LOCAL))


def test_tp1_into_tp2_and_back_equals_one_engine_on_every_turn(recipe):
    salt, history = fresh_salt(), prompt_of(250)
    history += generate(recipe, history, pb.ROUTE_LOCAL, salt).tokens
    for turn in range(2):
        prompt = history + prompt_of(80, turn)
        warm = generate(recipe, prompt, pb.ROUTE_DISAGGREGATED, salt)
        assert warm.placement.prefill_worker.startswith("prefill")
        assert warm.reuse.num_cached_tokens >= len(history) - 1
        assert warm.reuse.source in (pb.Reuse.PEER, pb.Reuse.POOL)
        assert_same(warm, generate(recipe, prompt, pb.ROUTE_LOCAL))
        history = prompt + warm.tokens


def test_data_parallel_ranks_are_addressed_alone_and_answer_together_as_they_do_apart(recipe):
    prompts = [prompt_of(60, seed) for seed in range(6)]

    def on_both_ranks():
        """For a while, the router avoids a rank whose steps were slow."""
        calls = [start(recipe, prompt, pb.ROUTE_LOCAL, max_tokens=12) for prompt in prompts]
        answers = [collect(call) for call in calls]
        return len({answer.placement.decode_worker for answer in answers}) == 2 and answers

    together = wait_for(on_both_ranks, 120, "requests on both ranks")
    for prompt, answer in zip(prompts[:3], together, strict=False):
        assert_same(generate(recipe, prompt, pb.ROUTE_LOCAL, max_tokens=12), answer)


def test_a_new_router_and_new_workers_of_another_block_size_resume_from_the_pool(
    recipe, store, tmp_path
):
    """The last in this module: it ends the first cluster, beginning with one rank of the group."""
    salt, prompt = fresh_salt(), prompt_of(200)
    history = prompt + generate(recipe, prompt, pb.ROUTE_DISAGGREGATED, salt).tokens
    for tokens in (history[:-1], prompt[:-1]):
        key = key_of(tokens, salt)
        wait_for(lambda key=key: len(names_in(store, key)) == 14, what="a whole entry")
    recipe.children["rank1"].signal(signal.SIGKILL)
    wait_for(lambda: recipe.children["rank0"].has_exited, 60, "the other rank to exit")
    recipe.stop()
    with cluster_of(tmp_path, store, two_ranks("--block-size=1024")) as cluster:
        assert cluster.workers[0].block_size not in {each.block_size for each in recipe.workers}
        for turn, cached in ((history + prompt_of(30), 205), ([*prompt, history[200] ^ 1], 199)):
            warm = generate(cluster, turn, pb.ROUTE_AUTO, salt)
            assert (warm.reuse.source, warm.reuse.num_cached_tokens) == (pb.Reuse.POOL, cached)
            assert_same(warm, generate(cluster, turn, pb.ROUTE_LOCAL))
        # A router that never dismisses rank 1 keeps it draining. Rank 0 must not wait for that.
        (held,) = (each for each in cluster.workers if each.id.startswith("rank1"))
        with grpc.insecure_channel(held.address) as channel:
            commands = queue.SimpleQueue()
            reports = WorkerStub(channel).Session(iter(commands.get, None))
            next(reports)
            cluster.children["rank1"].signal(signal.SIGTERM)
            log = cluster.children["rank0"].log
            wait_for(lambda: "draining" in log.read_text(), what="the other rank to drain")
            assert not cluster.children["rank1"].has_exited
            commands.put(None)
        assert [child.process.wait(60) for child in cluster.children.values()] == [0, 0]
