"""From a rollout record and the versions that serve, to each one's share. Pure functions."""

from collections.abc import Mapping

from blake3 import blake3

from cluster_api.proto.rollout_pb2 import RolloutRecord, Shares

_ROUNDING = 1e-6


def effective_percents(record: RolloutRecord, num_workers: Mapping[str, int]) -> dict[str, float]:
    """For each of `num_workers`, the oldest first. If none has a share, the oldest has all."""
    # A version has no time if only workers from before such records run it.
    versions = sorted(num_workers, key=lambda v: (record.first_seen_at.get(v, 0.0), v))
    given = num_workers if record.shares.by_workers else record.shares.percents
    if total := sum(given.get(version, 0) for version in versions):
        return {version: 100 * given.get(version, 0) / total for version in versions}
    return {version: 100.0 * (version == versions[0]) for version in versions}


def draw_version(percents: Mapping[str, float], name: str) -> str:
    """The same on every router, for one name and one set of shares."""
    point = 100 * int.from_bytes(blake3(name.encode()).digest(4)) / 2**32
    for version, percent in percents.items():
        if (point := point - percent) < 0:
            return version
    return max(percents, key=percents.__getitem__)


def complete_shares(asked: Shares, now: Mapping[str, float]) -> Shares:
    """`now` has each serving version's percent. Raises ValueError."""
    if asked.by_workers == bool(asked.percents):
        raise ValueError("give either percents or by_workers")
    percents: dict[str, float] = {}
    for name, percent in asked.percents.items():
        version = _find_version(name, now)
        if not 0 <= percent <= 100:
            raise ValueError(f"the share of {version} must be from 0 to 100, not {percent:g}")
        if version in percents:
            raise ValueError(f"{version} is named twice")
        percents[version] = percent
    rest, others = 100 - sum(percents.values()), [v for v in now if v not in percents]
    if percents and (rest < -_ROUNDING or (rest > _ROUNDING and not others)):
        raise ValueError(f"the shares add up to {100 - rest:g}%, not 100%")
    if percents and rest > _ROUNDING:
        total = sum(now[version] for version in others)
        percents |= {v: rest * now[v] / total for v in others} if total else {others[0]: rest}
    return Shares(
        percents=percents, by_workers=asked.by_workers, moves_sessions=asked.moves_sessions
    )


def _find_version(name: str, serving: Mapping[str, float]) -> str:
    found = [name] if name in serving else [v for v in serving if name and v.startswith(name)]
    if len(found) > 1:
        raise ValueError(f"{name!r} could be {' or '.join(found)}")
    if not found:
        known = ", ".join(serving) or "none"
        raise ValueError(f"no ready decode worker has the weights {name[:200]!r}; there is {known}")
    return found[0]
