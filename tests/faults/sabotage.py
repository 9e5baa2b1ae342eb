"""Faults inside a real worker. vLLM imports this module as a worker extension.

A test writes one line to the file named by the worker's pid, in the folder $SABOTAGE_FOLDER.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch

from cluster_api.proto.generation_pb2 import Reuse
from engine_host.attempts import EngineAttempts
from engine_host.host import EngineHost
from engine_host.vllm_adapter.engine import VllmEngine
from k3_cpu.model.causal_lm import K3ForCausalLM
from kv_transfer.mooncake.transport import MooncakeTransport, TransferError
from kv_transfer.scheduler.pool_jobs import PoolJobScheduler
from kv_transfer.worker.pull import PeerPull
from tests.support.cluster import freeze

ORDERS = Path(os.environ["SABOTAGE_FOLDER"]) / str(os.getpid())


class Extension:
    pass


def order():
    with suppress(FileNotFoundError):
        return ORDERS.read_text()
    return ""


def wrap(owner, name):
    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


class Busywork(torch.nn.Module):
    def forward(self):
        while order() == "busy":
            self.rest(int(time.monotonic() * 20) % 7)

    def rest(self, depth):
        return self.rest(depth - 1) if depth else time.sleep(0.05)


@wrap(K3ForCausalLM, "compute_logits")
def compute_logits(original, *args, **kwargs):
    logits = original(*args, **kwargs)
    match order():
        case "nan":
            logits[:] = float("nan")
        case "one token":
            logits[:, 65] = logits.max() + 30
        case "crawl" | "crawl, and wait at the pool" | "crawl, and linger" | "crawl, and poison":
            time.sleep(0.1)
        case "creep":
            time.sleep(1)
        case "freeze":
            while order() == "freeze":
                time.sleep(0.5)
        case "busy":
            Busywork()()
    return logits


@wrap(MooncakeTransport, "read")
def read(original, *args):
    """The peer has made its offer, and is struck just before its bytes are asked for."""
    match order().split():
        case ["signal", pid, number]:
            ORDERS.unlink(missing_ok=True)
            if int(number) == signal.SIGSTOP:
                freeze(int(pid))
            else:
                os.kill(int(pid), int(number))
        case ["fail", "a", "read"]:
            for orders in ORDERS.parent.iterdir():  # one read in the whole cluster
                orders.unlink(missing_ok=True)
            raise TransferError("sabotaged")
        case ["slow", "reads"]:
            time.sleep(1)
    return original(*args)


@wrap(PeerPull, "run")
def run(original, pull):
    """`zero state 0.5` clears the middle KDA layer's state, after the checksums have passed."""
    if order().startswith("dawdle"):
        time.sleep(float(order().split()[1]))
    report = original(pull)
    match order().split():
        case ["zero", "state", depth] if not report.error:
            memory = pull._memory
            regions = enumerate(memory.layout.regions)
            layers = [index for index, region in regions if region.name.endswith(".recurrent")]
            index = layers[round(float(depth) * (len(layers) - 1))]
            memory.views[index][pull._job.blocks[memory.groups[index]][0]].zero_()
            pull._finish_device_work()
    return report


@wrap(EngineAttempts, "submit")
def submit(original, attempts, session, prepared):
    if order() == "die at a request" and not prepared.state.is_probe:
        os._exit(1)
    params = prepared.request.sampling_params
    if order().endswith("poison") and params.seed == 666:
        params.allowed_token_ids = [65] * 1025  # past the checks, so vLLM's runner raises
    pull = prepared.state.pull
    if order().endswith("wait at the pool") and pull and pull.source == Reuse.POOL:
        ORDERS.write_text("waiting")
        while order() == "waiting":
            time.sleep(0.02)
    return original(attempts, session, prepared)


@wrap(PoolJobScheduler, "on_parked")
def on_parked(original, *args):
    return None if order() == "write nothing" else original(*args)


@wrap(VllmEngine, "close")
def close(original, engine):
    while order().endswith("linger"):
        time.sleep(0.05)
    return original(engine)


@wrap(EngineHost, "_advance")
def advance(original, host):
    if order() == "evict":
        host._snapshots.evict_all()
        ORDERS.unlink(missing_ok=True)
    return original(host)
