"""Engines of several ranks on one card. NCCL allows that only if each rank is a node of its own."""

import os
import re
import shlex
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import httpx

from baton.launch.process import stop_all
from k3_cpu.plugin import has_gpu
from tests.support.cluster import HOST, START_SECONDS, Cluster, component, wait_for
from tests.support.programs import REPOSITORY

_TP2 = ["--tensor-parallel-size=2"]
LAYOUTS = {
    "one": [],
    "dcp2": [*_TP2, "--decode-context-parallel-size=2"],
    "pp2": ["--pipeline-parallel-size=2"],
    "tp2ep": [*_TP2, "--enable-expert-parallel"],
    "dp2ep": ["--data-parallel-size=2", "--enable-expert-parallel", "--device-ids=0"],
}
FLAGS = [
    "--enforce-eager",
    "--disable-custom-all-reduce",
    "--dtype=bfloat16" if has_gpu() else "--dtype=float32",
    "--gpu-memory-utilization=0.02",
    f"--kv-cache-memory-bytes={2 << 30 if has_gpu() else 1 << 29}",
    "--max-model-len=4096",
    "--max-num-batched-tokens=4096",
    "--max-num-seqs=16",
    "--worker-extension-cls=tests.gpu.zeroing.Extension",
    *shlex.split(os.getenv("GPU_TEST_VLLM_ARGS", "")),
]
# Dozens of processes take turns on the card, and compile as they go.
_SETTINGS = [
    "transfer.protocol=tcp",
    "transfer.timeout_seconds=60",
    "transfer.lease_seconds=120",
    "pool.timeout_seconds=60",
    "pool.list_seconds=1",
    f"pool.memory_bytes={1 << 30}",
    f"host_cache.memory_bytes={128 << 20}",
    "health.stall_seconds=120",
    "health.canary_seconds=0",
    "health.warm_up=false",
]
_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.getenv("PYTHONPATH")])),
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # vLLM spawns if CUDA forbids that
    # Less to compile: no search for a kernel's best form, and no Inductor for small functions.
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
    "TORCH_COMPILE_DISABLE": "1",
    # Ranks talk over sockets.
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_USE_DIRECT_DCP_A2A": "0",
    "VLLM_USE_DIRECT_DCP_Q_GATHER": "0",
    "VLLM_USE_DIRECT_DCP_KV_GATHER": "0",
}
_DRAIN_SECONDS = 30
_PORT_BLOCKS = range(10_000, 12_000, 40)  # below Mooncake's ports, and those of `baton up`
_ERROR = re.compile(r"\w(Error|Exception)(:|$)|baton: |Fatal Python")


class Fleet(Cluster):
    """A store and a gateway, for workers and routers that come and go. Use it in a `with` block.

    It prints its progress, and after a failure each process's first error.
    """

    def __init__(self, folder, name, model="k3-duo", settings=()):
        self._stack, self._children, self._started = ExitStack(), [], time.monotonic()
        self._ports = self._claim_ports()
        super().__init__(folder, port=next(self._ports))
        self.name, self.model, self._store_port = name, model, next(self._ports)
        self._settings = [f"--set={setting}" for setting in (*_SETTINGS, *settings)]
        self._settings.append(f"--set=pool.address={HOST}:{self._store_port}")
        self.zero("")

    def __enter__(self):
        self._store = self._start("store", "store", f"--port={self._store_port}", *self._settings)
        own = f"--model={self.model}", f"--port={self.port}", f"--router={self.grpc_address}"
        self._gateway = self._start("gateway", "gateway", *own, "--", "--max-model-len=4096")
        return self

    def __exit__(self, kind, error, _):
        if kind:
            self._explain()
        self.say(f"FAILED: {error!r:.500}" if kind else "PASSED")
        self._kill(self._children)
        self._stack.close()

    def say(self, text):
        print(f"\n[{self.name}, {time.monotonic() - self._started:.0f} s] {text}", flush=True)

    def zero(self, kind):
        """In every snapshot that is pulled from now on: "state", "window", or "" for nothing."""
        (self.folder / "zero").write_text(kind)

    def start_worker(self, role, layout, *flags):
        """Returns at once, with each process and its port. A node that only follows has none."""
        rendezvous, nodes = next(self._ports), []
        for rank in range(1 + (layout != "one")):
            place = []
            if is_data_parallel := layout.startswith("dp"):
                place = [f"--data-parallel-rank={rank}", f"--data-parallel-rpc-port={rendezvous}"]
            elif layout != "one":
                place = ["--nnodes=2", f"--node-rank={rank}"]
                place += [f"--master-addr={HOST}", f"--master-port={rendezvous}"]
                place += [] if has_gpu() else ["--device-ids=0"]  # vLLM counts a node's devices
            name, port = f"{role}-{layout}-{rank}-{rendezvous}", next(self._ports)
            own = f"--model={self.model}", f"--name={name}", f"--port={port}", "--metrics-port=0"
            of_vllm = *FLAGS, *LAYOUTS[layout], *place, *flags
            child = self._start(name, role, *own, *self._settings, "--", *of_vllm)
            nodes.append((child, port if is_data_parallel or rank == 0 else None))
        return nodes

    def start_pair(self, prefill, decode, *flags):
        nodes = self.start_worker("prefill", prefill, *flags)
        return nodes + self.start_worker("decode", decode, *flags)

    def serve(self, nodes):
        """Starts a router for these workers, and waits for them."""
        workers = [f"--worker={HOST}:{port}" for _, port in nodes if port]
        own = f"--port={self.port + 1}", "--metrics-port=0", *self._settings
        self._router = self._start("router", "router", *own, *workers)

        def is_ready():
            time.sleep(0.2)
            for child in (self._store, self._gateway, self._router, *(each for each, _ in nodes)):
                assert not child.has_exited, child.explain_exit()
            with suppress(httpx.TransportError, KeyError):  # it may not have met the router yet
                return self.http.get("/ready").is_success and len(self.workers()) == len(workers)

        wait_for(is_ready, START_SECONDS, "the workers")
        self.say("serving")

    def end(self, nodes):
        """Drains these workers, which write what they hold to the pool, and kills their router."""
        for child, _ in nodes:
            os.kill(child.process.pid, signal.SIGTERM)
        for child, _ in nodes:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(_DRAIN_SECONDS)
        self._kill([self._router, *(child for child, _ in nodes)])

    def _claim_ports(self):
        """Ports that are merely free would collide: a worker binds its own only once it is up."""
        for first in _PORT_BLOCKS:
            with suppress(OSError):
                self._stack.enter_context(socket.create_server((HOST, first)))
                return iter(range(first + 1, first + _PORT_BLOCKS.step - 2, 3))
        raise AssertionError("every block of ports is taken")

    def _start(self, name, *arguments):
        environment = {**_ENVIRONMENT, "NCCL_HOSTID": name, "ZEROING_FILE": f"{self.folder}/zero"}
        child = component(self.folder, name, *arguments, environment=environment)
        self._children.append(self._stack.enter_context(child))
        return self._children[-1]

    def _explain(self):
        for child in self._children:
            lines = child.log.read_text(errors="replace").splitlines()
            start = next((i for i, line in enumerate(lines) if " ERROR " in line), 0)
            at = next((i for i in range(start, len(lines)) if _ERROR.search(lines[i])), None)
            shown = lines[-2:] if at is None else lines[max(0, at - 6) : at + 1]
            self.say("\n  ".join([f"{child.log}:", *(line[-200:] for line in shown)]))

    def _kill(self, children):
        for child in children:
            child.signal(signal.SIGKILL)
        stop_all(children)
