"""Where a turn runs: a pure function from a view of the cluster to a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster_api.proto.generation_pb2 import ROUTE_AUTO, ROUTE_LOCAL, Route
from router.index import POOL_PREFIX, Resumable

# A turn with no more new tokens than this continues on the decode worker that holds its session.
MAX_LOCAL_TOKENS = 512


@dataclass(frozen=True)
class WorkerView:
    id: str
    role: str
    group: str
    num_attempts: int


@dataclass(frozen=True)
class Source:
    holder: str
    snapshot: Resumable

    @property
    def is_pool(self) -> bool:
        return self.holder.startswith(POOL_PREFIX)


@dataclass(frozen=True)
class Plan:
    decode: str
    prefill: str | None
    """None when the decode worker computes the prompt itself."""
    source: Source | None
    """What the first worker to compute pulls beforehand."""
    num_cached_tokens: int
    reason: str


def place(
    workers: Sequence[WorkerView],
    resumable: Mapping[str, Resumable],
    num_tokens: int,
    route: "Route.ValueType",
) -> Plan | None:
    """None if no worker can take it."""

    def held(worker: WorkerView) -> int:
        return resumable[worker.id].num_tokens if worker.id in resumable else 0

    def best(candidates: list[WorkerView]) -> WorkerView:
        return min(candidates, key=lambda worker: (worker.num_attempts, -held(worker)))

    decoders = [worker for worker in workers if worker.role == "decode"]
    if not decoders:
        return None
    home = max(decoders, key=lambda worker: (held(worker), -worker.num_attempts))
    decode = home if held(home) else best(decoders)
    peers = [worker for worker in workers if worker.group == decode.group]
    prefillers = [worker for worker in peers if worker.role == "prefill"]
    is_small_step = held(decode) > 0 and num_tokens - held(decode) <= MAX_LOCAL_TOKENS
    is_local = route == ROUTE_LOCAL or (route == ROUTE_AUTO and is_small_step)
    first = decode if is_local or num_tokens < 2 or not prefillers else best(prefillers)
    holder = max(peers, key=held)
    if held(holder) == num_tokens - 1 and held(holder) > held(first) and first is not decode:
        first = holder if holder.role == "prefill" else decode
    source = Source(holder.id, resumable[holder.id]) if held(holder) > held(first) else None
    prefill = None if first is decode else first.id
    return Plan(decode.id, prefill, source, held(holder), "least loaded")
