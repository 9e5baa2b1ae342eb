"""vLLM's own disaggregated stack: its Mooncake connector, beside a store in host memory."""

import asyncio
import json
import os
import sys
import time
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.bench.endpoint import Endpoint, Reply
from benchmarks.compare.flags import CONNECTORS
from benchmarks.compare.systems import (
    HOST,
    VLLM_BUSY,
    VLLM_COMPUTED,
    Counter,
    Setup,
    System,
    take_port,
)
from cluster_api.errors import UserError
from kv_transfer.mooncake.native import PRIVATE_LIBRARIES, tcp_environment

_STORE_BYTES = "vllm:mooncake_store_operation_bytes_total"
_HANDED_OFF: Counter = "vllm:mooncake_bytes_transferred_sum", {}
_STORE_COUNTERS: dict[str, list[Counter]] = {
    "mooncake": [
        (_STORE_BYTES, {"operation": "save_put"}),
        (_STORE_BYTES, {"operation": "load_get"}),
    ],
    "offload": [
        ("vllm:kv_offload_store_bytes_total", {}),
        ("vllm:kv_offload_load_bytes_total", {}),
    ],
    "none": [],
}


def has_router() -> bool:
    return find_spec("vllm_router") is not None


class Connectors(System):
    """Behind `vllm-router`, or else driven by the client, which spares it a hop."""

    tuning = CONNECTORS

    def __init__(self, name: str, setup: Setup, with_router: bool, protocol: str) -> None:
        super().__init__(name, setup, setup.sizes.num_engines)
        if not with_router and self.num_engines > 2:
            raise UserError("more than one engine in a role needs vllm-router")
        self._with_router, self._protocol = with_router, protocol
        self._store = setup.sizes.connectors_store
        if self._store == "offload" and not setup.can_offload:
            self._store = "none"
        # The router passes on the decode engine's count, to which a handoff is a hit.
        self.reports_reuse = not with_router
        self.counters = {
            "busy": VLLM_BUSY,
            "moved_bytes": [_HANDED_OFF, *_STORE_COUNTERS[self._store]],
            "store_bytes": _STORE_COUNTERS[self._store],
            "computed_tokens": [VLLM_COMPUTED],
            "failed_transfers": [
                ("vllm:mooncake_num_failed_transfers_total", {}),
                ("vllm:mooncake_num_failed_recvs_total", {}),
            ],
        }

    async def start(self) -> dict[str, Endpoint]:
        sizes, environment = self.setup.sizes, self._environment()
        if self._store == "mooncake":
            environment["MOONCAKE_CONFIG_PATH"] = str(self._start_store(environment))
        bootstrap_ports = [take_port() for _ in range(sizes.num_prefill)]
        prefills = [
            self._serve_role(f"prefill-{index}", port, environment)
            for index, port in enumerate(bootstrap_ports)
        ]
        decodes = [
            self._serve_role(f"decode-{index}", None, environment)
            for index in range(sizes.num_decode)
        ]
        for url in prefills + decodes:
            await self.await_answer(f"{url}/health")
        if self._with_router:
            url = self._start_router(dict(zip(prefills, bootstrap_ports, strict=True)), decodes)
            await self.await_answer(f"{url}/health")
            return {self.name: Endpoint(url, sizes.model)}
        bootstrap = f"http://{HOST}:{bootstrap_ports[0]}"
        engines = (await self.await_answer(f"{bootstrap}/query")).json()
        source = {"remote_bootstrap_addr": bootstrap, "remote_engine_id": engines["0"]["engine_id"]}
        return {self.name: PairedEndpoint(prefills[0], decodes[0], sizes.model, source)}

    def _environment(self) -> dict[str, str]:
        libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(PRIVATE_LIBRARIES)])
        environment = {"LD_LIBRARY_PATH": os.pathsep.join(libraries), **tcp_environment()}
        if self._protocol == "nvlink_intra":
            # It would override the protocol of handoffs too. The store asks for TCP by name.
            del environment["MC_FORCE_TCP"]
            environment["MC_INTRANODE_NVLINK"] = "1"
        if self._store == "offload":
            # Offloading chooses this layout for prefill, and a handoff copies raw pages.
            environment["VLLM_KV_CACHE_LAYOUT"] = "LBHNC"
        return environment

    def _start_store(self, environment: dict[str, str]) -> Path:
        """Starts the master, and gives the file that tells engines of it."""
        port, path = take_port(), self.setup.logs / f"{self.name}-store.json"
        store = {
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": f"{HOST}:{port}",
            "protocol": "tcp",
            "global_segment_size": self.setup.sizes.store_bytes,
            "local_buffer_size": 256 << 20,
        }
        path.write_text(json.dumps(store))
        package = find_spec("mooncake")
        assert package and package.submodule_search_locations, "Mooncake is not installed"
        master = Path(next(iter(package.submodule_search_locations))) / "mooncake_master"
        rpc = f"--rpc_address={HOST}", f"--rpc_port={port}"
        metrics = f"--metrics_host={HOST}", f"--metrics_port={take_port()}"
        self.spawn("master", [str(master), *rpc, *metrics], **environment)
        return path

    def _serve_role(
        self, name: str, bootstrap_port: int | None, environment: dict[str, str]
    ) -> str:
        is_prefill = bootstrap_port is not None
        transfer = json.dumps(self._transfer_config(is_prefill))
        sizes = self.setup.sizes
        own = environment | {
            "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(bootstrap_port or take_port()),
            # A request cancelled at a run's end would hold its blocks for eight minutes.
            "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(
                round(max(30, sizes.fleet_seconds, sizes.burst_seconds))
            ),
        }
        prefill_bytes, decode_bytes = sizes.split_cache(sizes.connectors_prefill_share)
        cache_bytes = prefill_bytes if is_prefill else decode_bytes
        return self.serve(name, [f"--kv-transfer-config={transfer}"], cache_bytes, **own)

    def _transfer_config(self, is_prefill: bool) -> dict[str, Any]:
        role, sizes = "kv_producer" if is_prefill else "kv_consumer", self.setup.sizes
        handoff = _connector("MooncakeConnector", role, mooncake_protocol=self._protocol)
        if self._store == "mooncake":
            # The lookup port only names a socket file, which engines on one host must not share.
            extra = {"lookup_rpc_port": take_port(), "save_decode_cache": not is_prefill}
            store = _connector("MooncakeStoreConnector", "kv_both" if is_prefill else role, **extra)
        elif self._store == "offload" and is_prefill:
            # Not --kv-offloading-size, which would take the place of the Mooncake connector.
            num_bytes = sizes.total_store_bytes // sizes.num_prefill
            store = _connector("OffloadingConnector", "kv_both", cpu_bytes_to_use=num_bytes)
        else:
            # Only with no other connector does decode reuse rows for which it has no state.
            return handoff
        return _connector("MultiConnector", role, connectors=[handoff, store])

    def _start_router(self, prefills: dict[str, int], decodes: list[str]) -> str:
        port = take_port()
        command = [
            *(sys.executable, "-m", "vllm_router.launch_router", "--policy=cache_aware"),
            *("--vllm-pd-disaggregation", "--kv-connector=mooncake", "--log-level=warning"),
            *(f"--host={HOST}", f"--port={port}", "--worker-startup-check-interval=1"),
            *(f"--prometheus-host={HOST}", f"--prometheus-port={take_port()}"),
            *(part for url, own in prefills.items() for part in ("--prefill", url, str(own))),
            *(part for url in decodes for part in ("--decode", url)),
        ]
        self.spawn("router", command)
        return f"http://{HOST}:{port}"


def _connector(name: str, role: str, **extra: Any) -> dict[str, Any]:
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


class PairedEndpoint(Endpoint):
    """Sends each request to the prefill and the decode engine at once, under one transfer id."""

    def __init__(self, prefill_url: str, decode_url: str, model: str, source: dict[str, str]):
        super().__init__(decode_url, model)
        self._prefill_url, self._source = prefill_url, source

    async def complete(
        self, prompt: NDArray[np.uint32], num_tokens: int, reply: Reply | None = None
    ) -> Reply:
        reply = reply or Reply(time.perf_counter())
        shared = {"transfer_id": f"xfer-{uuid.uuid4()}"}
        sending = {"do_remote_decode": True, "do_remote_prefill": False, **shared}
        taking = {"do_remote_decode": False, "do_remote_prefill": True, **shared, **self._source}
        plain = {"stream": False, "stream_options": None, "return_token_ids": None}
        first = self.encode(prompt, 1, kv_transfer_params=sending, **plain)
        second = self.encode(prompt, num_tokens, kv_transfer_params=taking)
        # If the prefill fails, the group cancels the decode, which would wait for minutes.
        try:
            async with asyncio.TaskGroup() as tasks:
                prefill = tasks.create_task(self._prefill(first))
                tasks.create_task(self.stream(second, reply))
        except ExceptionGroup as errors:
            reply.error, reply.ended_at = repr(errors.exceptions[0])[:200], time.perf_counter()
        else:
            # The decode engine counts whatever it was handed as cached.
            reply.num_cached_tokens = prefill.result()
        return reply

    async def _prefill(self, body: bytes) -> int:
        async with self.http.post(f"{self._prefill_url}/v1/completions", data=body) as response:
            if response.status != 200:
                raise RuntimeError(f"prefill answered {response.status}: {await response.text()}")
            usage = (await response.json())["usage"]
        return int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
