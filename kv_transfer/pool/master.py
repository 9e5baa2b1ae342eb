"""What Mooncake's master tells over HTTP. None of it counts as a use of an object."""

import urllib.parse
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from typing import NamedTuple

import orjson

from cluster_api.channels import join_address
from kv_transfer.pool.mooncake import split_address

_TIMEOUT_SECONDS = 10.0
MASTER_ERRORS = (OSError, HTTPException, ValueError)


class MasterCounts(NamedTuple):
    num_objects: str
    num_evictions: tuple[str, ...]
    members: frozenset[str]
    """Changes when one joins, leaves or restarts."""


class MasterView:
    """Any thread may call it. Its methods block, and raise one of `MASTER_ERRORS`."""

    def __init__(self, address: str) -> None:
        host, port = split_address(address)
        self._url = f"http://{join_address(host, port + 1)}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def count(self) -> MasterCounts:
        lines = self._get("/metrics").splitlines()

        def samples(*names: str) -> tuple[str, ...]:
            return tuple(line for line in lines if line.startswith(names))

        return MasterCounts(
            "".join(samples("master_key_count")),
            samples("master_evicted_key_count", "master_evict_disk_replica_requests_total"),
            frozenset(samples("segment_total_capacity_bytes", "master_total_file_capacity_bytes")),
        )

    def list_names(self) -> list[str]:
        return self._get("/get_all_keys").splitlines()

    def holds(self, names: Sequence[str]) -> list[bool]:
        query = urllib.parse.urlencode({"keys": ",".join(names)}, safe="/,")
        found = orjson.loads(self._get(f"/batch_query_keys?{query}")).get("data", {})
        return [found.get(name, {}).get("ok", True) for name in names]

    def _get(self, path: str) -> str:
        with self._opener.open(self._url + path, timeout=_TIMEOUT_SECONDS) as response:
            return str(response.read().decode(errors="replace"))
