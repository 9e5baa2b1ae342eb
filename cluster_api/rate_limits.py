"""A tenant's limits on requests and tokens a minute."""

from cluster_api.config.security import Tenant


class _Bucket:
    """Fills at a steady rate up to its size, and may go into debt. With no rate it never limits."""

    def __init__(self) -> None:
        self._per_second = self._size = self._spent = self._updated_at = 0.0

    def resize(self, per_minute: float | None, size: float | None = None) -> None:
        self._per_second = (per_minute or 0) / 60
        self._size = size or max(1.0, per_minute or 0)

    def spend(self, amount: float, now: float) -> None:
        """A negative amount is a refund."""
        if self._per_second:
            refill = (now - self._updated_at) * self._per_second
            self._spent = max(0.0, max(0.0, self._spent - refill) + amount)
            self._updated_at = now

    def wait_seconds(self, now: float) -> float:
        """Until it holds one."""
        self.spend(0, now)
        return self._per_second and max(0.0, self._spent + 1 - self._size) / self._per_second


class RateLimits:
    """One tenant's, in one process, on its event loop.

    A request's tokens are not known when it starts. It is let in while any are left, and what it
    takes beyond them delays the next.
    """

    def __init__(self) -> None:
        self._requests, self._tokens = _Bucket(), _Bucket()

    def set_rates(self, tenant: Tenant) -> None:
        """What has been spent stays spent."""
        self._requests.resize(tenant.requests_per_minute, tenant.burst)
        self._tokens.resize(tenant.tokens_per_minute)

    def take_turn(self, now: float) -> float:
        """Counts one request and returns 0, or else the seconds until the tenant may send one."""
        wait = max(self._requests.wait_seconds(now), self._tokens.wait_seconds(now))
        if not wait:
            self._requests.spend(1, now)
        return wait

    def spend_tokens(self, num_tokens: int, now: float) -> None:
        self._tokens.spend(num_tokens, now)
