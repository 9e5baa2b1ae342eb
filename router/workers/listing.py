"""The workers as `GetCluster` lists them."""

import asyncio
from collections.abc import Callable, Iterable, Mapping

from cluster_api.proto.router_pb2 import Cluster
from router.workers.fleet import Fleet

_WORKERS_PER_TURN = 32


async def list_workers(
    fleet: Fleet, addresses: Iterable[str], costs_of: Callable[[str], Mapping[str, float]]
) -> Cluster:
    """Hundreds take tens of milliseconds, so tokens are relayed in between."""
    cluster, workers = Cluster(), sorted(fleet.connected(), key=lambda worker: worker.id)
    silent = set(addresses) - {worker.address for worker in workers}
    for number, worker in enumerate(workers, 1):
        if fleet.is_connected(worker.id):
            status = fleet.status_of(worker)
            status.costs.update(costs_of(worker.id))
            cluster.workers.append(status)
        if number % _WORKERS_PER_TURN == 0:
            await asyncio.sleep(0)
    for address in sorted(silent):
        cluster.workers.add(id=address, address=address, state="connecting")
    return cluster


def answer_probe(fleet: Fleet, num_gateways: int) -> Cluster:
    """All that a gateway needs to say whether it is ready, and to choose its router."""
    ready = (w for w in fleet.workers.values() if fleet.state_of(w) == "ready")
    decoder = next((worker for worker in ready if worker.hello.role == "decode"), None)
    listed = [fleet.status_of(decoder)] if decoder else []
    return Cluster(workers=listed, num_gateways=num_gateways, num_workers=len(fleet.workers))
