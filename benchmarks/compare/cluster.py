"""Baton, as `baton up` starts it."""

import asyncio
import json
import sys
from collections.abc import Sequence
from typing import Any

from baton.bench.endpoint import Endpoint
from baton.commands.options import read_config
from benchmarks.compare.flags import BATON
from benchmarks.compare.systems import HOST, Setup, System, get, take_port

_POOL_BYTES = "baton_worker_pool_bytes_total"


class Baton(System):
    tuning = BATON

    def __init__(
        self,
        name: str,
        setup: Setup,
        settings: Sequence[str],
        routes: Sequence[str],
        is_colocated: bool = False,
    ) -> None:
        sizes = setup.sizes
        super().__init__(name, setup, 1 if is_colocated else sizes.num_engines)
        self._settings, self._config = settings, read_config(None, list(settings), {})
        self._routes = ["auto"] if is_colocated else routes
        if is_colocated:
            self._roles = {"prefill": (0, 0), "decode": (1, sizes.total_cache_bytes)}
        else:
            prefill, decode = sizes.split_cache(sizes.baton_prefill_share)
            self._roles = {
                "prefill": (sizes.num_prefill, prefill),
                "decode": (sizes.num_decode, decode),
            }
        prefill, decode, self._pool_bytes = sizes.split_store()
        self._tier_bytes = {
            "prefill": prefill // sizes.num_prefill,
            "decode": prefill + decode if is_colocated else decode // sizes.num_decode,
        }
        self._port = take_port()
        self.url = f"http://{HOST}:{self._port}"
        self.counters = {
            "busy": [("baton_running_requests", {}), ("baton_worker_requests", {})],
            "moved_bytes": [
                ("baton_worker_pulled_bytes_total", {}),  # from the pool too
                (_POOL_BYTES, {"direction": "written"}),
            ],
            "saved_bytes": [("baton_worker_host_copied_bytes_total", {"kind": "save"})],
            "store_bytes": [(_POOL_BYTES, {})],
            "computed_tokens": [("baton_worker_computed_tokens_total", {"phase": "prefill"})],
            "failed_transfers": [("baton_worker_pulls_total", {"outcome": "failed"})],
            "departures": [("baton_worker_departures_total", {})],
        }

    async def start(self) -> dict[str, Endpoint]:
        sizes = self.setup.sizes
        command = [
            *(sys.executable, "-m", "baton", "up", f"--model={sizes.model}"),
            *(f"--port={self._port}", f"--log-dir={self.setup.logs / self.name}"),
            "--set=gateway.heartbeat_seconds=3600",  # an early heartbeat drops the headers
            f"--set=pool.memory_bytes={self._pool_bytes}",
            *(f"--set=host_cache.{role}_bytes={size}" for role, size in self._tier_bytes.items()),
            *(f"--set={setting}" for setting in self._settings),
        ]
        for role, (count, cache_bytes) in self._roles.items():
            given = getattr(self._config, role).vllm_args
            flags = json.dumps([f"--kv-cache-memory-bytes={cache_bytes}", *given])
            command += [f"--{role}={count}", f"--set={role}.vllm_args={flags}"]
        self.spawn("up", [*command, "--", *self.engine_flags()])
        await self.await_answer(f"{self.url}/ready")
        while True:
            cluster = (await self.await_answer(f"{self.url}/v1/cluster")).json()
            if sum(worker["state"] == "ready" for worker in cluster["workers"]) >= self.num_engines:
                break
            await asyncio.sleep(0.5)
        return {
            f"{self.name} {route}": Endpoint(self.url, sizes.model, {"x-baton-route": route})
            for route in self._routes
        }

    async def read_metrics(self) -> dict[str, str]:
        # A worker that was restarted has another port.
        self.metrics_urls = (await get(f"{self.url}/v1/cluster")).json()["metrics_urls"]
        return await super().read_metrics()

    async def inspect(self) -> dict[str, Any]:
        cluster = (await get(f"{self.url}/v1/cluster")).json()
        problems = [
            f"{worker['id']} is {worker['state']}: {worker['detail']}"
            for worker in cluster["workers"]
            if worker["state"] != "ready"
        ]
        # The counter remembers a worker that a canary took out and a later one brought back.
        if num_departures := (await self.count())["departures"]:
            problems.append(f"workers have left service {num_departures:g} times: see router.log")
        own = {"cluster": cluster, "num_departures": num_departures, "problems": problems}
        return await super().inspect() | own
