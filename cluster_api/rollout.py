"""Merging rollout records, which routers and workers do alike."""

from cluster_api.proto.rollout_pb2 import RolloutRecord

_MAX_VERSIONS = 256


def merge_records(first: RolloutRecord, second: RolloutRecord) -> RolloutRecord:
    """The later shares, and each version's earlier arrival."""
    merged = RolloutRecord()
    merged.CopyFrom(max(first, second, key=lambda record: (record.revision, record.set_at)))
    seen = dict(first.first_seen_at)
    for weights, at in second.first_seen_at.items():
        seen[weights] = min(at, seen.get(weights, at))
    merged.ClearField("first_seen_at")
    merged.first_seen_at.update(sorted(seen.items(), key=lambda it: it[::-1])[-_MAX_VERSIONS:])
    return merged
