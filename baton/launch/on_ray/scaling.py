"""Following the pool sizes that the router asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families


@dataclass(frozen=True)
class Member:
    name: str
    role: str
    """The one that it has now, which may not be the one that it started with."""
    is_serving: bool


@dataclass
class Resize:
    roles_to_start: list[str] = field(default_factory=list)
    names_to_drain: list[str] = field(default_factory=list)


def read_wanted(metrics: str) -> dict[str, int]:
    return {
        sample.labels["role"]: round(sample.value)
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
        if sample.name == "baton_wanted_workers"
    }


def plan_resize(members: Sequence[Member], wanted: Mapping[str, int]) -> Resize:
    """`members` come oldest first. Those not yet serving go first, then the newest."""
    resize = Resize()
    for role, count in wanted.items():
        pool = sorted((m for m in members if m.role == role), key=lambda m: not m.is_serving)
        resize.roles_to_start += [role] * (count - len(pool))
        resize.names_to_drain += [member.name for member in pool[count:]]
    return resize
