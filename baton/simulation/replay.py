"""Sessions played against a simulated cluster."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

from baton.bench.workload import IdealCache, Session
from baton.simulation.cluster import SimulatedCluster
from baton.simulation.results import SimulatedOutcome
from cluster_api.proto.generation_pb2 import GenerateRequest


@dataclass(frozen=True)
class SimulatedClient:
    session: Session
    salt: str = ""
    tenant: str = ""
    priority: int = 0


def make_clients(
    sessions: Sequence[Session], count: int, ramp_seconds: float
) -> list[SimulatedClient]:
    """Sessions repeat under new salts until there are `count`. Starts spread over the ramp."""
    return [
        SimulatedClient(
            replace(session, start_seconds=session.start_seconds + ramp_seconds * i / count),
            salt=str(i // len(sessions)),
        )
        for i, session in enumerate(islice(cycle(sessions), count))
    ]


def replay(
    cluster: SimulatedCluster,
    clients: Sequence[SimulatedClient],
    concurrency: int | None = None,
    on_request: Callable[[], None] = lambda: None,
    until: float = float("inf"),
) -> list[SimulatedOutcome]:
    """At most `concurrency` sessions run at once. A refused turn is not tried again."""
    clock, outcomes = cluster.clock, list[SimulatedOutcome]()
    ideals: defaultdict[str, IdealCache] = defaultdict(IdealCache)
    waiting: Iterator[tuple[int, SimulatedClient]] = enumerate(
        sorted(clients, key=lambda client: client.session.start_seconds)
    )
    began_at = clock.now

    def begin_next() -> None:
        for number, client in islice(waiting, 1):
            delay = max(0.0, began_at + client.session.start_seconds - clock.now)
            schedule(number, client, clock.now + delay, 0, delay)

    def schedule(
        number: int, client: SimulatedClient, started_at: float, index: int, least: float
    ) -> None:
        if index == len(client.session.turns):
            begin_next()
            return
        turn = client.session.turns[index]
        delay = max(least + turn.think_seconds, started_at + turn.earliest_seconds - clock.now)
        clock.call_later(delay, partial(send, number, client, started_at, index))

    def send(number: int, client: SimulatedClient, started_at: float, index: int) -> None:
        turn = client.session.turns[index]

        def on_end(outcome: SimulatedOutcome) -> None:
            on_request()
            if outcome.error is None:
                outcome.num_ideal_cached_tokens = ideals[client.salt].serve(turn)
            pause = outcome.error.retry_after_seconds if outcome.error else 0.0
            schedule(number, client, started_at, index + 1, pause)

        request = GenerateRequest(
            request_id=str(number),
            cache_salt=client.salt,
            tenant=client.tenant,
            priority=client.priority,
        )
        outcomes.append(cluster.send(turn, request, on_end))

    for _ in range(min(concurrency or len(clients), len(clients))):
        begin_next()
    clock.run(until)
    return outcomes
