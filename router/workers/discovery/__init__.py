"""Where the workers are: the configured addresses, a file, and Kubernetes' EndpointSlices."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from cluster_api.config import Config
from cluster_api.errors import UserError
from router.workers.discovery.address_file import follow_file


@asynccontextmanager
async def discover(
    config: Config, set_addresses: Callable[[Iterable[str]], None]
) -> AsyncIterator[None]:
    """While open, gives `set_addresses` every source's addresses whenever one source changes.

    A source that cannot be read keeps its last answer: workers outlive their directory.
    """
    found = {"configured": set(config.router.workers)}

    def update(source: str, addresses: set[str]) -> None:
        if found.get(source) != addresses:
            found[source] = addresses
            set_addresses(sorted(set().union(*found.values())))

    followers = []
    if config.discovery.services:
        try:
            from router.workers.discovery import kubernetes
        except ModuleNotFoundError:
            raise UserError("discovery.services needs baton-serve's kubernetes extra") from None
        server = await kubernetes.load_credentials(config.discovery)
        followers.append(kubernetes.follow(server, config.discovery, partial(update, "kubernetes")))
    if config.discovery.file:
        followers.append(follow_file(Path(config.discovery.file), partial(update, "file")))
    set_addresses(config.router.workers)
    tasks = [asyncio.create_task(follower) for follower in followers]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
