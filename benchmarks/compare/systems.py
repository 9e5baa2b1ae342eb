"""What the systems have in common, and one plain vLLM."""

import asyncio
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from baton.bench.endpoint import Endpoint
from baton.launch.ports import free_ports
from baton.models import ModelFiles
from benchmarks.compare.flags import (
    COLOCATED,
    RIVAL_CPU_FLAGS,
    RIVAL_FLAGS,
    RIVAL_GPU_FLAGS,
    Tuning,
    gpu_flags,
)
from benchmarks.compare.processes import Process
from benchmarks.compare.sizes import Sizes
from k3_cpu.plugin import has_gpu

HOST = "127.0.0.1"
_ENVIRONMENT = {
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SSM_CONV_STATE_LAYOUT": "DS",
    "PYTHONUNBUFFERED": "1",
}
_ENGINE_HOST_BYTES = 6 << 30
_POLL_SECONDS = 0.25

Counter = tuple[str, dict[str, str]]
"""A sample's name, and labels that it must have."""
VLLM_COMPUTED: Counter = "vllm:prompt_tokens_by_source_total", {"source": "local_compute"}
VLLM_BUSY: list[Counter] = [("vllm:num_requests_running", {}), ("vllm:num_requests_waiting", {})]


@dataclass(frozen=True)
class Setup:
    """One system's."""

    sizes: Sizes
    files: ModelFiles
    logs: Path
    vllm_flags: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    parts: Sequence[str] = ()

    @property
    def can_offload(self) -> bool:
        """On a CPU the cache is host memory already."""
        return has_gpu() and self.sizes.store_bytes > 0


class System(ABC):
    counters: Mapping[str, Sequence[Counter]]
    """Sums by name. "busy" is zero when no request is left in the system."""
    tuning: Tuning
    reports_reuse = True
    """Whether an answer's `cached_tokens` are those that no engine computed."""

    def __init__(self, name: str, setup: Setup, num_engines: int) -> None:
        self.name, self.setup, self.num_engines = name, setup, num_engines
        self.processes: list[Process] = []
        self.metrics_urls: list[str] = []

    @property
    def gpu_bytes(self) -> int:
        sizes = self.setup.sizes
        each = self.setup.files.weight_bytes + sizes.working_bytes
        return sizes.total_cache_bytes + self.num_engines * each

    @property
    def host_bytes(self) -> int:
        return self.setup.sizes.total_store_bytes + self.num_engines * _ENGINE_HOST_BYTES

    @abstractmethod
    async def start(self) -> dict[str, Endpoint]:
        """Its rows in the table, once it serves."""

    def engine_flags(self) -> list[str]:
        """They come last, so that the operator's own override all others."""
        sizes = self.setup.sizes
        device = gpu_flags(sizes, self.tuning) if has_gpu() else []
        return [f"--max-model-len={sizes.context_tokens}", *device, *self.setup.vllm_flags]

    def spawn(self, name: str, command: Sequence[str], **environment: str) -> None:
        if not has_gpu():
            threads = max(1, len(os.sched_getaffinity(0)) // self.num_engines)
            environment["OMP_NUM_THREADS"] = str(threads)
        log = self.setup.logs / f"{self.name}-{name}.log"
        environment = {**_ENVIRONMENT, **environment, **self.setup.environment}
        self.processes.append(Process(command, log, environment))

    def serve(self, name: str, flags: Sequence[str], cache_bytes: int, **environment: str) -> str:
        """Starts `vllm serve`, and gives its URL."""
        port, setup = take_port(), self.setup
        command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(setup.files.folder)),
            *(flag for flag in setup.files.engine_flags() if not flag.startswith("--model=")),
            *(f"--host={HOST}", f"--port={port}", f"--served-model-name={setup.sizes.model}"),
            *RIVAL_FLAGS,
            *(RIVAL_GPU_FLAGS if has_gpu() else RIVAL_CPU_FLAGS),
            f"--kv-cache-memory-bytes={cache_bytes}",
            *flags,
            *self.engine_flags(),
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
                return await get(url)
            except httpx.HTTPError:
                await asyncio.sleep(0.5)

    async def read_metrics(self) -> dict[str, str]:
        """By URL, without the comments and vLLM's buckets, which are most of the bytes."""

        def is_kept(line: str) -> bool:
            is_bucket = line.startswith("vllm:") and "_bucket{" in line
            return not (line.startswith("#") or "_created" in line or is_bucket)

        texts = {url: (await get(url)).text for url in self.metrics_urls}
        return {url: "\n".join(filter(is_kept, text.splitlines())) for url, text in texts.items()}

    async def inspect(self) -> dict[str, Any]:
        """What it says of itself. "problems" names workers that have left service."""
        return {"metrics": await self.read_metrics()}

    async def await_idle(self) -> bool:
        """Whether, within the limit, no request was left and nothing was computed or moved."""
        deadline = time.monotonic() + self.setup.sizes.idle_seconds
        earlier, counts = None, await self.count()
        while counts != earlier or counts["busy"]:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
            earlier, counts = counts, await self.count()
        return True

    async def count(self) -> dict[str, float]:
        """Each of `counters`, summed over its engines."""
        samples: list[Any] = []
        for text in (await self.read_metrics()).values():
            for family in text_string_to_metric_families(text):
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


class Colocated(System):
    tuning = COLOCATED

    def __init__(self, name: str, setup: Setup) -> None:
        super().__init__(name, setup, 1)
        self.counters = {"computed_tokens": [VLLM_COMPUTED], "busy": VLLM_BUSY}

    async def start(self) -> dict[str, Endpoint]:
        sizes = self.setup.sizes
        offloading = f"--kv-offloading-size={sizes.total_store_bytes / 2**30:g}"
        flags = [offloading] if self.setup.can_offload else []
        url = self.serve("engine", flags, sizes.total_cache_bytes)
        await self.await_answer(f"{url}/health")
        return {self.name: Endpoint(url, sizes.model)}


def take_port() -> int:
    return free_ports(HOST, 1)[0]


@cache
def _client() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=10, trust_env=False)


async def get(url: str) -> httpx.Response:
    return (await _client().get(url, headers={"connection": "close"})).raise_for_status()
