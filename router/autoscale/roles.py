"""When a worker should move to the other pool, and which one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cluster_api.config.autoscale import AutoscaleConfig
from cluster_api.proto.worker_pb2 import Hello
from router.cost.model import layout_of

OTHER_ROLE = {"prefill": "decode", "decode": "prefill"}
# The pool that gives must end up this much lighter than the other was, or the worker would return.
_MARGIN = 0.75


class Pool(NamedTuple):
    num_ready: int
    demand: float
    bounds: tuple[int, int]


def needy_role(pools: Mapping[str, Pool], high_load: float) -> str | None:
    """The role that should take a worker from the other, if any."""
    for role, taker in pools.items():
        giver = pools[OTHER_ROLE[role]]
        if not 0 < taker.num_ready < taker.bounds[1] or giver.num_ready <= max(giver.bounds[0], 1):
            continue
        load = taker.demand / taker.num_ready
        if load > high_load and giver.demand / (giver.num_ready - 1) < _MARGIN * load:
            return role
    return None


def pick_mover(workers: Sequence[Hello], role: str) -> Hello | None:
    """A lone worker whose engine is like one in `role`'s pool.

    By id and not by load, so that routers which decide together pick the same one.
    """
    profiles = {_profile(hello) for hello in workers if hello.role == role}
    domains = [hello.failure_domain or hello.worker_id for hello in workers]
    num_ranks = Counter(domains)
    movers = [
        hello
        for hello, domain in zip(workers, domains, strict=True)
        if hello.role != role and _profile(hello) in profiles and num_ranks[domain] == 1
    ]
    # One that was started for this role goes home first.
    return max(movers, key=lambda it: (it.worker_id.startswith(role), it.worker_id), default=None)


def _profile(hello: Hello) -> tuple[object, ...]:
    sizes = layout_of(hello), hello.max_running, hello.max_step_tokens, hello.max_tokens
    return frozenset(hello.traits.items()), *sizes


class RoleBalancer:
    """Holds a move back until the need has lasted, with the pools unchanged."""

    def __init__(self, config: AutoscaleConfig) -> None:
        self._config = config
        self._situation: tuple[object, ...] = ()
        self._since = 0.0

    def update(self, pools: Mapping[str, Pool], now: float) -> str | None:
        """The role that should take a worker now, if any."""
        role = needy_role(pools, self._config.high_load)
        situation = (role, *(pool.num_ready for pool in pools.values()))
        if situation != self._situation:
            self._situation, self._since = situation, now
        if role is None or now - self._since < self._config.role_change_seconds:
            return None
        self._since = now
        return role
