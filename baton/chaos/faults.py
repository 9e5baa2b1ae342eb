"""The faults, and a seeded order of them."""

import os
import random
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from baton.chaos.cluster import OwnCluster

Kind = Literal["kill", "restart", "pause", "freeze"]

# A pause ends before anyone gives the process up; a freeze outlasts every keepalive.
_STOPPED_SECONDS = {"pause": 2.0, "freeze": 10.0}
_RECOVERY_SECONDS = 300
_SERVICES = "router", "store"
# The first few matter most, and a short run has only those.
_MENU: tuple[tuple[Kind, str], ...] = (
    ("kill", "decode"),
    ("kill", "router"),
    ("kill", "store"),
    ("freeze", "prefill"),
    ("restart", "decode"),
    ("kill", "prefill"),
    ("freeze", "decode"),
    ("freeze", "router"),
    ("freeze", "store"),
    ("restart", "prefill"),
    ("restart", "router"),
    ("pause", "decode"),
    ("pause", "prefill"),
)


@dataclass(frozen=True)
class Fault:
    kind: Kind
    """A restart is a SIGTERM, which drains a worker."""
    target: str

    @property
    def is_fatal(self) -> bool:
        return self.kind not in _STOPPED_SECONDS

    def __str__(self) -> str:
        return f"{self.kind} {self.target}"


def plan_faults(count: int, workers: Sequence[str], seed: int) -> list[Fault]:
    """The first worker of each role is never ended, so that a leak in it has time to show."""
    generator, faults = random.Random(seed), []
    for index in range(count):
        kind, part = _MENU[index % len(_MENU)]
        names = [name for name in workers if name.startswith(part)] or [part]
        mortal = names if kind in _STOPPED_SECONDS else names[1:] or names
        faults.append(Fault(kind, generator.choice(mortal)))
    generator.shuffle(faults)
    return faults


def pair_up(faults: Sequence[Fault]) -> list[list[Fault]]:
    """The faults that strike together: one of the router or the store, with one of a worker.

    Two workers never fail at once, since a request that meets both is meant to fail.
    """
    of_services = [fault for fault in faults if fault.target in _SERVICES]
    of_workers = [fault for fault in faults if fault.target not in _SERVICES]
    return [list(filter(None, pair)) for pair in zip_longest(of_workers, of_services)]


def inflict(cluster: OwnCluster, faults: Sequence[Fault]) -> None:
    """All at once. Returns when the cluster is whole again."""
    pids, what = {fault: cluster.pid(fault.target) for fault in faults}, describe(faults)
    stopped = sorted((_STOPPED_SECONDS[f.kind], pids[f]) for f in faults if not f.is_fatal)
    began = time.monotonic()
    try:
        for fault, pid in pids.items():
            if fault.is_fatal:
                os.kill(pid, signal.SIGKILL if fault.kind == "kill" else signal.SIGTERM)
            else:
                os.killpg(pid, signal.SIGSTOP)
        for seconds, pid in stopped:
            time.sleep(max(0.0, began + seconds - time.monotonic()))
            os.killpg(pid, signal.SIGCONT)
    except BaseException:
        for _, pid in stopped:
            os.killpg(pid, signal.SIGCONT)
        raise

    def has_restarted() -> bool:
        return all(cluster.pid(f.target) != pids[f] for f in faults if f.is_fatal)

    cluster.wait_until(has_restarted, what, _RECOVERY_SECONDS)
    cluster.wait_until(cluster.is_whole, what, _RECOVERY_SECONDS)


def describe(faults: Sequence[Fault]) -> str:
    return " and ".join(map(str, faults))
