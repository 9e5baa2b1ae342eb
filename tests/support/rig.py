"""One real engine that a test can reach into, with no host or router around it.

It runs in a process of its own, since vLLM changes global state. `open_rig` gives a proxy whose
methods are those of `EngineRig`. A handoff goes from the engine to itself, over Mooncake.
"""

import os
import secrets
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from cluster_api.heap import permanent_objects
from cluster_api.keys import PrefixKeys, pack_tokens
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Submit
from kv_transfer.kinds import STATE
from tests.support.forks import FORKS, use_environment

_rig = None


@dataclass
class RigResult:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached: int = 0
    source: str = ""
    miss: str = ""
    moved_bytes: int = 0


def ask(prompt, salt=None, from_pool=0, checkpoints=(), **sampling):
    """A greedy request, cold unless its salt was used before."""
    greedy = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    request = pb.GenerateRequest(
        packed_token_ids=pack_tokens(prompt),
        cache_salt=salt or secrets.token_hex(8),
        checkpoints=checkpoints,
        sampling=pb.Sampling(**greedy | sampling),
    )
    submit = Submit(attempt_id=secrets.token_hex(8), request=request)
    if from_pool:
        submit.pull.num_tokens, submit.pull.source = from_pool, pb.Reuse.POOL
    return submit


def key_of(tokens, salt):
    return PrefixKeys(pack_tokens(tokens), salt).at(len(tokens))


@contextmanager
def writing_states(rig, ability):
    """As a model does whose kernel can write only these from inside a pass."""
    spec = rig.snapshots.spec
    rig.snapshots.spec = replace(spec, write_ability=ability)
    try:
        yield
    finally:
        rig.snapshots.spec = spec


class EngineRig:
    def __init__(self, settings, flags):
        os.environ |= {"OMP_NUM_THREADS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
        from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

        from baton.models import find_model
        from cluster_api.config import load_config
        from cluster_api.fork_server import ForkServer
        from decode_worker.policy import StreamFirstPolicy
        from decode_worker.profile import DECODE
        from decode_worker.roles import load_roles
        from engine_host.vllm_adapter.config import build_vllm_config
        from engine_host.vllm_adapter.engine import VllmEngine
        from engine_host.vllm_adapter.requests import RequestBuilder

        self.config = load_config(None, settings, {})
        flags = [*find_model(self.config.model).engine_flags(), *flags]
        policy, forks = StreamFirstPolicy(self.config.decode), ForkServer(cpu_seconds=30)
        self.engine = VllmEngine(build_vllm_config(self.config, DECODE, flags), policy, "rig")
        self.builder = RequestBuilder(self.config, self.engine, load_roles(self.engine), forks)
        self.scheduler, self.snapshots = self.engine.core.scheduler, self.engine.snapshots
        if has_kv_transfer_group():  # or the ranks are other processes
            self.worker = get_kv_transfer_group().worker
            self.memory = self.worker._memory
        self.results, self.states, self.held = {}, {}, []

    def call(self, function, *arguments):
        """For what only one test needs. `function` must be importable."""
        return function(self, *arguments)

    def block_size(self):
        return self.scheduler.block_size

    def run(self, *submits, settle=True):
        """One result for each, run as a batch. A single request gives a single result."""
        for submit in submits:
            self.start(submit)
        results = [self.finish(submit) for submit in submits]
        if settle:
            self.settle()
        return results if len(results) > 1 else results[0]

    def start(self, submit):
        prepared = self.builder.prepare(submit)
        self.results[submit.attempt_id], self.states[submit.attempt_id] = (
            RigResult(),
            prepared.state,
        )
        self.engine.add_request(prepared.request, prepared.state)

    def finish(self, submit):
        self.step_until(lambda: submit.attempt_id not in self.snapshots.states)
        result, reuse = (
            self.results.pop(submit.attempt_id),
            self.states.pop(submit.attempt_id).reuse,
        )
        result.cached, result.miss = reuse.num_cached_tokens, reuse.miss_reason
        result.source, result.moved_bytes = pb.Reuse.Source.Name(reuse.source), reuse.moved_bytes
        return result

    def abort_after(self, submit, num_steps):
        self.start(submit)
        for _ in range(num_steps):
            self.step()
        self.engine.abort(submit.attempt_id)
        result = self.finish(submit)
        self.settle()
        return result

    def step(self, pause_seconds=0.002):
        self.snapshots.pool.directory.take_changes()
        outputs, did_compute, _ = self.engine.step() if self.engine.has_work else ([], False, [])
        for output in outputs:
            if result := self.results.get(output.request_id):
                result.tokens += output.token_ids
                result.logprobs += [step.values[0] for step in output.logprobs]
        if not (did_compute or outputs):
            time.sleep(pause_seconds)
        return bool(did_compute or outputs)

    def step_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()
        return value

    def settle(self):
        """Run until nothing is left to do, when no block may be in use."""
        self.step_until(lambda: not self.engine.has_work)
        assert self.scheduler.tables.num_used_blocks == len(self.held)

    def reset(self):
        """Back to an empty cache, with no host tier, no pool writes and no replays."""
        self.scheduler.tables.pool.free_blocks(self.held)
        self.held, self.snapshots.is_speculating, self.snapshots.pool.is_used = [], False, False
        self.snapshots.host.is_used = False
        self.evict_all()
        self.settle()

    def evict_all(self):
        self.snapshots.evict_all()

    def use_host_tier(self):
        self.snapshots.host.is_used = True

    def evict_parked(self):
        """The host tier keeps its copies."""
        for snapshot in list(self.snapshots.cache):
            self.snapshots.cache.evict(snapshot)

    def shrink_to(self, num_blocks):
        pool = self.scheduler.tables.pool
        self.held += pool.get_new_blocks(pool.get_num_free_blocks() - num_blocks)

    def parked(self):
        return sorted((each.num_tokens, each.reason.value) for each in self.snapshots.cache)

    def metric(self, name, **labels):
        from prometheus_client import REGISTRY

        return REGISTRY.get_sample_value(name, labels) or 0

    def pretend_to_speculate(self):
        """vLLM's CPU runner cannot, but the scheduler then trusts no state at an answer's end."""
        self.snapshots.is_speculating = True

    def first_chunk(self, submit, num_offered_tokens):
        self.start(submit)
        request = self.scheduler.requests[submit.attempt_id]
        num_tokens = self.scheduler._mamba_block_aligned_split(request, num_offered_tokens)
        self.finish(submit)
        return num_tokens

    def fill_with_nan(self):
        for view in self.memory.views:
            view[1:].fill_(255)

    # Handoffs.

    def handoff(self, prompt, fault=None, is_guarded=True, num_held_rows=0):
        """Prefill, offer, forget, pull, answer. An unguarded fault strikes before the seal."""
        salt, cache = secrets.token_hex(8), self.snapshots.cache
        self.run(ask(prompt[:-1], salt, max_tokens=1), ask(prompt[:-21:-1], salt, max_tokens=1))
        snapshot = cache.get(key_of(prompt[:-1], salt))
        other = cache.get(key_of(prompt[:-21:-1], salt))
        decode = ask(prompt, salt)
        decode.pull.num_tokens, decode.pull.source = len(prompt) - 1, pb.Reuse.PEER
        if not is_guarded:
            self._strike(fault, snapshot.blocks, other.blocks)
        self.snapshots.offer_parked(decode.attempt_id, snapshot.key, num_held_rows)
        (offer,) = self.step_until(self.snapshots.take_offers)
        if is_guarded:
            self._strike(fault, snapshot.blocks, other.blocks)
        if fault == "dropped":
            offer.shards[0].ClearField("state_checksums")
        self.evict_all()
        if fault == "nan":
            free = [b.block_id for b in self.scheduler.tables.pool.blocks[1:] if not b.ref_cnt]
            for view in self.memory.views:
                view[free] = 255
        self.start(decode)
        self.hand_over(offer)
        result = self.finish(decode)
        self.snapshots.end_lease(decode.attempt_id)
        self.settle()
        return result

    def hand_over(self, offer):
        """To a pull that holds no rows, and so asks for those that the offer leaves out."""
        self.snapshots.add_peer_offer(offer)
        if offer.first_row:
            (wanted,) = self.step_until(self.snapshots.pulls.take_wanted_rows)
            self.snapshots.offers.offer_earlier(wanted.lease_id, wanted.num_held_rows)
            self.snapshots.add_peer_offer(*self.step_until(self.snapshots.take_offers))

    def handoff_with_late_answers(self, prompt):
        """With a drafter, vLLM collects a rank's answers before the step's seal, not after."""
        rank = self.worker
        take, late = rank.take_rank_results, [None]
        rank.take_rank_results = lambda: late.append(take()) or late.pop(0)
        try:
            return self.handoff(prompt)
        finally:
            del rank.take_rank_results

    def _strike(self, fault, blocks, other_blocks):
        memory = self.memory
        for region, view, group in zip(
            memory.layout.regions, memory.views, memory.groups, strict=True
        ):
            kind = (
                region.name.rpartition(".")[2].partition("_")[0] if region.kind == STATE else "page"
            )
            if kind == fault:
                view[blocks[group][0]].zero_()
            elif fault == "swapped" and region.kind == STATE:
                view[blocks[group][0]] = view[other_blocks[group][0]]

    # The pool.

    def use_pool(self):
        self.snapshots.pool.is_used = True
        client = self.worker._pool.client
        self.step_until(lambda: self.snapshots.pool.directory.is_up and client.is_connected)

    def move_to_pool(self):
        """Write everything, then forget it here."""
        self.snapshots.pool.flush()
        self.step_until(lambda: not self.snapshots.pool.is_busy)
        self.evict_all()

    def pause(self):
        """Stay idle until the pool has what it would write unasked."""
        self.step_until(lambda: not self.snapshots.pool.is_busy)

    def pooled(self):
        self.step()
        return set(self.snapshots.pool.directory.entries)

    def order_pool(self, method, *arguments):
        getattr(self.snapshots.pool, method)(*arguments)
        self.step_until(lambda: not self.snapshots.pool.is_busy)


def _create(*arguments):
    global _rig
    with permanent_objects():
        _rig = EngineRig(*arguments)


def _invoke(name, *arguments, **options):
    import torch

    with torch.inference_mode():
        return getattr(_rig, name)(*arguments, **options)


class _Proxy:
    def __init__(self, executor):
        self._executor = executor

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        submit = partial(self._executor.submit, _invoke, name)
        return lambda *arguments, **options: submit(*arguments, **options).result()


@contextmanager
def open_rig(settings, flags):
    executor = ProcessPoolExecutor(1, FORKS, use_environment, [dict(os.environ)])
    pid = executor.submit(os.getpid).result()
    try:
        executor.submit(_create, settings, flags).result()
        yield _Proxy(executor)
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        executor.shutdown()
