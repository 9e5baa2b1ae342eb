"""Blocks that stay pinned while a peer may read them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass
class _Lease:
    expires_at: float = 0.0
    blocks: set[int] = field(default_factory=set)
    at_end: list[Callable[[], None]] = field(default_factory=list)


class Leases:
    """Owns the pins on offered blocks, one for each lease and block. For the engine's thread only.

    A peer that reads after its lease has ended gets a checksum mismatch, never wrong state.
    """

    def __init__(
        self,
        lease_seconds: float,
        pin: Callable[[Iterable[int]], None],
        unpin: Callable[[Iterable[int]], None],
    ) -> None:
        self._lease_seconds, self._pin, self._unpin = lease_seconds, pin, unpin
        self._leases: dict[str, _Lease] = {}

    @property
    def num_blocks(self) -> int:
        return len(set().union(*(lease.blocks for lease in self._leases.values())))

    def hold(self, lease_id: str, blocks: Iterable[int], now: float) -> None:
        """Start a lease, or add blocks to it. Either way its time starts again."""
        lease = self._leases.setdefault(lease_id, _Lease())
        added = set(blocks) - lease.blocks
        self._pin(added)
        lease.blocks |= added
        lease.expires_at = now + self._lease_seconds

    def hold_elsewhere(self, lease_id: str, unpin: Callable[[], None], now: float) -> None:
        """For what the caller has pinned outside the engine's cache."""
        self.hold(lease_id, (), now)
        self._leases[lease_id].at_end.append(unpin)

    def renew(self, lease_id: str, now: float) -> None:
        """Harmless if the lease has ended or never began."""
        if lease := self._leases.get(lease_id):
            lease.expires_at = now + self._lease_seconds

    def release(self, lease_id: str) -> None:
        """Harmless if the lease has ended or never began."""
        if lease := self._leases.pop(lease_id, None):
            self._unpin(lease.blocks)
            for unpin in lease.at_end:
                unpin()

    def expire(self, now: float) -> list[str]:
        ended = [name for name, lease in self._leases.items() if lease.expires_at <= now]
        for lease_id in ended:
            self.release(lease_id)
        return ended
