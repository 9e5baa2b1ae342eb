"""Choosing ports for processes that bind them only once they are up."""

import random
import socket
from collections import deque
from contextlib import ExitStack, suppress

from cluster_api.errors import UserError

_MAX_CLAIMS = 256
_claims: deque[socket.socket] = deque()


def free_ports(host: str, count: int, avoid: set[int] | None = None) -> list[int]:
    """Below the range from which the kernel picks, so that none is taken while a model loads."""
    taken, ports = set(avoid or ()), []
    for _ in range(count):
        span = free_span(host, 2, taken)  # a gateway or a store also takes the next
        taken.update(span)
        ports.append(span[0])
    return ports


def free_span(host: str, count: int, avoid: set[int]) -> range:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for _ in range(1000):
        first = random.randrange(20000, 32000)
        if avoid.isdisjoint(span := range(first, first + count)):
            with suppress(OSError), ExitStack() as held:
                for port in span:
                    held.enter_context(socket.create_server((host, port), family=family))
                    _claim(port)
                return span
    raise UserError(f"found no free port on {host}")


def _claim(port: int) -> None:
    """Keeps other launchers off a port that is not bound yet. Raises OSError if one has it."""
    with ExitStack() as on_failure:
        claim = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        claim.bind(f"\0baton-port-{port}")
        on_failure.pop_all()
    _claims.append(claim)
    if len(_claims) > _MAX_CLAIMS:
        _claims.popleft().close()
