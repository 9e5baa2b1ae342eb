"""Listing and watching EndpointSlices, the router's only rights in a cluster."""

import asyncio
import json
import logging
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from kubernetes_asyncio import client
from kubernetes_asyncio.config import load_incluster_config, load_kube_config

from cluster_api.config.discovery import DiscoveryConfig
from cluster_api.errors import UserError
from router.workers.discovery.slices import Json, worker_addresses

logger = logging.getLogger(__name__)

# The server ends each watch after this, so a longer silence is a dead connection.
_WATCH_SECONDS = 60
_CONNECT_SECONDS = 10
_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 10.0


async def load_credentials(config: DiscoveryConfig) -> Any:
    """Never from ~/.kube/config or $KUBECONFIG, which may name some other cluster."""
    server = client.Configuration()
    try:
        if config.kubeconfig:
            path = Path(config.kubeconfig).expanduser().resolve(strict=True)
            await load_kube_config(str(path), client_configuration=server, persist_config=False)
        else:
            load_incluster_config(client_configuration=server)
    except Exception as error:
        # The library's own message may quote the file, which holds credentials.
        reason = error.strerror if isinstance(error, OSError) else "it is not a valid kubeconfig"
        raise UserError(
            f"cannot use discovery.kubeconfig {config.kubeconfig}: {reason}"
            if config.kubeconfig
            else "discovery.services needs a pod's service account, or discovery.kubeconfig"
        ) from None
    return server


async def follow(server: Any, config: DiscoveryConfig, update: Callable[[set[str]], None]) -> None:
    delay_seconds = _RETRY_SECONDS
    async with client.ApiClient(server) as api:
        while True:
            try:
                async for slices in _list_and_watch(client.DiscoveryV1Api(api), config):
                    update(worker_addresses(slices))
                    delay_seconds = _RETRY_SECONDS
            except Exception as error:
                reason = str(error) or type(error).__name__
                logger.warning("keeping the known workers: cannot watch EndpointSlices: %s", reason)
                delay_seconds = min(2 * delay_seconds, _MAX_RETRY_SECONDS)
            await asyncio.sleep(delay_seconds * random.uniform(0.25, 0.5))


async def _list_and_watch(api: Any, config: DiscoveryConfig) -> AsyncIterator[list[Json]]:
    """Every slice, now and after each change, until the watch ends or expires."""
    async with _request(api, config) as response:
        listing = await response.json()
    slices = {one["metadata"]["name"]: one for one in listing["items"]}
    yield list(slices.values())
    since = listing["metadata"]["resourceVersion"]
    async with _request(
        api, config, watch=True, resource_version=since, timeout_seconds=_WATCH_SECONDS
    ) as response:
        async for line in response.content:
            event = json.loads(line)
            if event["type"] == "ERROR":
                return
            name = event["object"]["metadata"]["name"]
            if event["type"] == "DELETED":
                slices.pop(name, None)
            else:
                slices[name] = event["object"]
            yield list(slices.values())


@asynccontextmanager
async def _request(api: Any, config: DiscoveryConfig, **query: Any) -> AsyncIterator[Any]:
    """Raw JSON: the library's models reject the null `endpoints` of a Service with no pods."""
    response = await api.list_namespaced_endpoint_slice(
        config.namespace,
        label_selector=f"kubernetes.io/service-name in ({','.join(config.services)})",
        _preload_content=False,
        _request_timeout=(_CONNECT_SECONDS, _WATCH_SECONDS + _CONNECT_SECONDS),
        **query,
    )
    async with response:
        if response.status != 200:
            raise ConnectionError(f"{response.status} {(await response.text()).strip()}")
        yield response
