"""Admission by working set: when the tiers overflow, sessions that have no snapshot wait.

The limit is learnt, because sizes do not give it: sessions share rows, the tiers hold copies of
each other's, and other routers have sessions too. There is no limit until sessions in play
come back to find their snapshots evicted.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping

from prometheus_client import Counter as MetricCounter
from prometheus_client import Gauge

from cluster_api.config.admission import AdmissionConfig
from router.scheduling.sessions import TrackedSession

# Over about this many turns, a share of losses this large means an overflow. One loss is less.
_NUM_TURNS, _MAX_LOSS_SHARE = 64, 0.025
# After a loss, the limit is this share of what is in play. The rest is room for sessions to grow.
_HEADROOM = 0.9
# With no loss, the limit rises by this share in the first period, and then ever faster. A period
# is long enough for most sessions in play to have come back.
_FIRST_RISE = 0.02
# From halfway to the size that overflowed, it rises this much slower: overflows are costly.
_PROBE_SLOWNESS = 10
_MAX_QUIET_PERIODS = 8
_NUM_PAUSES, _PAUSE_QUANTILE, _PAUSE_FACTOR = 128, 0.9, 2.0
_MIN_IDLE_SECONDS = 0.5
# A cluster that has run nothing for this share of the idle period has time to compute anything.
_SLACK_SHARE = 0.25
# A request under this share of the mean session's tokens is too small to wait.
_SMALL_SHARE = 0.1

IN_PLAY = Gauge("baton_working_set_bytes", "The sessions that this router has in play")
LIMIT = Gauge("baton_working_set_limit_bytes", "What the tiers were found to hold; 0 if unknown")
LOST = MetricCounter("baton_lost_sessions", "Sessions in play that found their snapshot evicted")


class WorkingSet:
    """Owns the sessions in play, and the limit on their bytes. Called only by the `Dispatcher`.

    A session is in play while a turn of it runs, and for one idle period after that. The period is
    twice the pause that nine in ten pauses stay under.
    """

    def __init__(self, config: AdmissionConfig) -> None:
        self.config = config
        self._sizes: dict[TrackedSession, tuple[str, int, int]] = {}
        """Each one's tenant, bytes and tokens."""
        self._by_tenant = Counter[str]()
        self._num_tokens = 0
        self._running = Counter[TrackedSession]()
        self._idle_since: dict[TrackedSession, float] = {}
        """The earliest first."""
        self._pauses = deque[float](maxlen=_NUM_PAUSES)
        self._idle_seconds = config.session_idle_seconds
        self._limit_bytes, self._lost_at, self._busy_at = math.inf, 0.0, 0.0
        self._overflow_bytes = math.inf
        self._loss_share = self._cycle_seconds = 0.0

    def __contains__(self, session: TrackedSession | None) -> bool:
        return session in self._sizes

    def note_return(self, session: TrackedSession, now: float) -> None:
        """Its next turn has arrived."""
        if (pause := now - (session.ended_at or 0.0)) < self.config.session_idle_seconds:
            self._cycle_seconds += (now - session.began_at - self._cycle_seconds) / _NUM_TURNS
            self._pauses.append(pause)
            usual = sorted(self._pauses)[int(_PAUSE_QUANTILE * len(self._pauses))]
            self._idle_seconds = max(_MIN_IDLE_SECONDS, _PAUSE_FACTOR * usual)

    def begin_turn(self, session: TrackedSession, tenant: str, num_bytes: int, length: int) -> None:
        self._remove(session)
        self._sizes[session] = tenant, num_bytes, length
        self._by_tenant[tenant] += num_bytes
        self._num_tokens += length
        self._running[session] += 1

    def end_turn(self, session: TrackedSession, now: float) -> None:
        self._running[session] -= 1
        self._busy_at = now
        if not self._running[session]:
            del self._running[session]
            self._idle_since[session] = now

    def retire(self, session: TrackedSession) -> None:
        if session not in self._running:
            self._remove(session)

    def note_resume(self) -> None:
        self._loss_share -= self._loss_share / _NUM_TURNS

    def note_loss(self, now: float) -> None:
        """The tiers gave up a snapshot while its session was in play."""
        LOST.inc()
        self._loss_share += (1 - self._loss_share) / _NUM_TURNS
        if self._loss_share > _MAX_LOSS_SHARE:
            in_play = self._by_tenant.total()
            if now - self._lost_at > self._period_seconds or not self.is_limited(now):
                self._overflow_bytes = in_play  # later losses are of the same overflow
            self._limit_bytes, self._lost_at = _HEADROOM * in_play, now

    def forget_limit(self) -> None:
        """For when the tiers have grown."""
        self._limit_bytes = self._overflow_bytes = math.inf

    def expire(self, now: float) -> None:
        period = min(self._idle_seconds, self.config.session_idle_seconds)
        while self._idle_since:
            session, since = next(iter(self._idle_since.items()))
            if now - since < period:
                break
            self._remove(session)
        limit = self.limit_bytes(now)
        IN_PLAY.set(self._by_tenant.total())
        LIMIT.set(limit if limit < math.inf else 0)

    def is_limited(self, now: float) -> bool:
        return self.limit_bytes(now) < math.inf

    def limit_bytes(self, now: float) -> float:
        periods = (now - self._lost_at) / self._period_seconds
        if periods > _PROBE_SLOWNESS * _MAX_QUIET_PERIODS or not self.config.session_wait_seconds:
            return math.inf
        # What the tiers hold lies between the size that overflowed and the size that was left.
        middle = math.sqrt(self._limit_bytes * _HEADROOM * self._overflow_bytes)
        return min(self._limit_bytes * _rise(periods), middle * _rise(periods / _PROBE_SLOWNESS))

    @property
    def _period_seconds(self) -> float:
        return max(self._idle_seconds, _PAUSE_FACTOR * self._cycle_seconds)

    def has_room(self, tenant: str, num_bytes: int, num_tokens: int, now: float) -> bool:
        """For one more session. A tenant under its share always has room."""
        limit = self.limit_bytes(now)
        if self._by_tenant.total() + num_bytes <= limit or not self._sizes:
            return True
        if num_tokens < _SMALL_SHARE * self._num_tokens / len(self._sizes):
            return True
        if not self._running and now - self._busy_at > _SLACK_SHARE * self._idle_seconds:
            return True
        share = _share_of(tenant, self._by_tenant, self.config.tenant_weights)
        return self._by_tenant[tenant] + num_bytes <= share * limit

    def _remove(self, session: TrackedSession) -> None:
        self._idle_since.pop(session, None)
        if size := self._sizes.pop(session, None):
            tenant, num_bytes, num_tokens = size
            self._by_tenant[tenant] -= num_bytes
            self._num_tokens -= num_tokens
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]


def _rise(periods: float) -> float:
    return 1 + _FIRST_RISE * (math.exp2(periods) - 1)


def _share_of(tenant: str, in_play: Mapping[str, int], weights: Mapping[str, float]) -> float:
    return weights.get(tenant, 1.0) / sum(weights.get(name, 1.0) for name in {tenant, *in_play})
