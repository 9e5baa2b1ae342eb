"""What the systems have in common, and the two simple ones."""

import asyncio
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from baton.bench.endpoint import Endpoint
from baton.local import free_ports
from baton.models import ModelFiles
from baton.options import read_config
from benchmarks.compare.processes import Process
from benchmarks.compare.sizes import Sizes
from decode_worker.profile import DECODE
from engine_host.profile import RoleProfile
from k3_cpu.plugin import has_gpu
from prefill_worker.profile import PREFILL

HOST = "127.0.0.1"
_GPU_FLAGS = (
    '--compilation-config={"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}',
    "--gpu-memory-utilization=0.05",  # with a fixed cache, only what must be free at the start
)
_ENVIRONMENT = {
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SSM_CONV_STATE_LAYOUT": "DS",
    "PYTHONUNBUFFERED": "1",
}
_POOL_BYTES = "baton_worker_pool_bytes_total"
_taken_ports: set[int] = set()

Counter = tuple[str, dict[str, str]]
"""A sample's name, and labels that it must have."""
VLLM_COMPUTED: Counter = "vllm:prompt_tokens_by_source_total", {"source": "local_compute"}


@dataclass(frozen=True)
class Setup:
    sizes: Sizes
    files: ModelFiles
    logs: Path
    vllm_flags: Sequence[str] = ()
    rival_flags: Sequence[str] = ()

    @property
    def num_engines(self) -> int:
        """In a disaggregated system."""
        return self.sizes.num_prefill + self.sizes.num_decode

    def engine_flags(self, cache_bytes: int) -> list[str]:
        """For every engine of every system."""
        context = f"--max-model-len={self.sizes.context_tokens}"
        device = _GPU_FLAGS if has_gpu() else ()
        return [context, f"--kv-cache-memory-bytes={cache_bytes}", *device, *self.vllm_flags]


class System(ABC):
    counters: Mapping[str, Sequence[Counter]]
    save_delay_seconds = 0.0

    def __init__(self, name: str, setup: Setup, num_engines: int) -> None:
        self.name, self.setup, self.num_engines = name, setup, num_engines
        self.processes: list[Process] = []
        self.metrics_urls: list[str] = []

    @abstractmethod
    async def start(self) -> dict[str, Endpoint]:
        """Its rows in the table, once it serves."""

    def spawn(self, name: str, command: Sequence[str], **environment: str) -> None:
        if not has_gpu():
            threads = max(1, len(os.sched_getaffinity(0)) // self.num_engines)
            environment["OMP_NUM_THREADS"] = str(threads)
        log = self.setup.logs / f"{self.name}-{name}.log"
        self.processes.append(Process(command, log, _ENVIRONMENT | environment))

    def serve(self, name: str, flags: Sequence[str], cache_bytes: int, **environment: str) -> str:
        """Starts `vllm serve`, and gives its URL."""
        port, setup = take_port(), self.setup
        command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(setup.files.folder)),
            *(flag for flag in setup.files.engine_flags() if not flag.startswith("--model=")),
            *(f"--host={HOST}", f"--port={port}", f"--served-model-name={setup.sizes.model}"),
            *("--enable-prefix-caching", "--prefix-match-unit=64"),
            *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
            *flags,
            *setup.engine_flags(cache_bytes),
            *setup.rival_flags,
        ]
        self.spawn(name, command, **environment)
        self.metrics_urls.append(f"http://{HOST}:{port}/metrics")
        return f"http://{HOST}:{port}"

    def check(self) -> None:
        for process in self.processes:
            process.check()

    async def await_answer(self, url: str) -> httpx.Response:
        while True:
            self.check()
            try:
                return await _get(url)
            except httpx.HTTPError:
                await asyncio.sleep(0.5)

    async def count(self) -> dict[str, float]:
        """Each of `counters`, summed over its engines."""
        samples: list[Any] = []
        for url in self.metrics_urls:
            for family in text_string_to_metric_families((await _get(url)).text):
                samples += family.samples
        return {
            name: sum(
                sample.value
                for sample in samples
                for metric, labels in counters
                if sample.name == metric and labels.items() <= sample.labels.items()
            )
            for name, counters in self.counters.items()
        }


class Baton(System):
    def __init__(
        self, name: str, setup: Setup, settings: Sequence[str], routes: Sequence[str]
    ) -> None:
        super().__init__(name, setup, setup.num_engines)
        self._settings, self._routes = settings, routes
        self.save_delay_seconds = read_config(None, list(settings), {}).pool.idle_seconds
        self.counters = {
            "moved_bytes": [
                ("baton_worker_pulled_bytes_total", {}),  # from the pool too
                (_POOL_BYTES, {"direction": "written"}),
            ],
            "store_bytes": [(_POOL_BYTES, {})],
            "computed_tokens": [("baton_worker_computed_tokens_total", {"phase": "prefill"})],
            "failed_transfers": [("baton_worker_pulls_total", {"outcome": "failed"})],
        }

    async def start(self) -> dict[str, Endpoint]:
        sizes, port = self.setup.sizes, take_port()
        command = [
            *(sys.executable, "-m", "baton", "up", f"--model={sizes.model}", f"--port={port}"),
            *(f"--prefill={sizes.num_prefill}", f"--decode={sizes.num_decode}"),
            f"--log-dir={self.setup.logs / self.name}",
            "--set=gateway.heartbeat_seconds=3600",  # an early heartbeat drops the headers
            f"--set=pool.memory_bytes={sizes.store_bytes * self.num_engines}",
            *(f"--set={setting}" for setting in self._settings),
            *("--", *self.setup.engine_flags(sizes.cache_bytes)),
        ]
        self.spawn("up", command)
        url = f"http://{HOST}:{port}"
        await self.await_answer(f"{url}/ready")
        while True:
            cluster = (await self.await_answer(f"{url}/v1/cluster")).json()
            if sum(worker["state"] == "ready" for worker in cluster["workers"]) >= self.num_engines:
                break
            await asyncio.sleep(0.5)
        self.metrics_urls = cluster["metrics_urls"]
        return {
            f"{self.name} {route}": Endpoint(url, sizes.model, {"x-baton-route": route})
            for route in self._routes
        }


class Colocated(System):
    def __init__(self, name: str, setup: Setup) -> None:
        super().__init__(name, setup, 1)
        self.counters = {"computed_tokens": [VLLM_COMPUTED]}

    async def start(self) -> dict[str, Endpoint]:
        # A prefill worker's steps, with a decode worker's number of streams.
        streams = [flag for flag in role_flags(DECODE) if flag.startswith("--max-num-seqs")]
        cache_bytes = self.setup.sizes.cache_bytes * self.setup.num_engines
        url = self.serve("engine", [*role_flags(PREFILL), *streams], cache_bytes)
        await self.await_answer(f"{url}/health")
        return {self.name: Endpoint(url, self.setup.sizes.model)}


def role_flags(profile: RoleProfile) -> Sequence[str]:
    return profile.gpu_flags if has_gpu() else profile.cpu_flags


def take_port() -> int:
    """Never the same twice, though a server binds its port long after. The next is kept too."""
    (port,) = free_ports(HOST, 1, avoid=_taken_ports)
    _taken_ports.update((port - 1, port, port + 1))
    return port


@cache
def _client() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=10, trust_env=False)


async def _get(url: str) -> httpx.Response:
    return (await _client().get(url, headers={"connection": "close"})).raise_for_status()
