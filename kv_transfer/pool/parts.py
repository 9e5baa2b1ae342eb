"""How a cache layout divides into the parts of a pool entry."""

from typing import NamedTuple

from kv_transfer.layout import Layout
from kv_transfer.pool.names import ObjectNames, part_name


class Family(NamedTuple):
    """Regions that ranks share out alike. One head of them all makes one part."""

    is_state: bool
    num_heads: int
    regions: list[int]
    head_bytes: int


def families(layout: Layout) -> list[Family]:
    found: dict[tuple[bool, int], list[int]] = {}
    for index, region in enumerate(layout.regions):
        found.setdefault((region.is_state, region.num_heads), []).append(index)
    return [
        Family(*kind, indices, sum(layout.regions[index].head_bytes for index in indices))
        for kind, indices in found.items()
    ]


def names_for(layout: Layout, fingerprint: str) -> ObjectNames:
    def parts(is_state: bool) -> tuple[str, ...]:
        return tuple(
            part_name(is_state, family.num_heads, head)
            for family in families(layout)
            if family.is_state == is_state
            for head in range(family.num_heads)
        )

    return ObjectNames(fingerprint, parts(False), parts(True))
