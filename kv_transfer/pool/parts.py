"""How a cache layout divides into the parts of a pool entry."""

from typing import NamedTuple

from kv_transfer.kinds import STATE, CacheKind, SlidingWindow
from kv_transfer.layout import Layout
from kv_transfer.pool.names import POOL_FORMAT, SPAN_TOKENS, ObjectNames

SPAN = SPAN_TOKENS[POOL_FORMAT]


class Family(NamedTuple):
    """Regions of one kind, whose heads ranks share out alike. One head of them all is one part."""

    kind: CacheKind
    num_heads: int
    regions: list[int]
    head_bytes: int

    def part(self, head: int) -> str:
        return f"{self.kind.letter}{head}of{self.num_heads}"

    def parts(self, head: int) -> list[str]:
        """A window has one for each span of its reach. A short prompt leaves the last empty."""
        if not isinstance(self.kind, SlidingWindow):
            return [self.part(head)]
        reach = self.kind.reach
        return [f"{self.part(head)}.{first}of{reach}" for first in range(0, reach, SPAN)]

    @property
    def max_object_bytes(self) -> int:
        return self.head_bytes * (1 if self.kind == STATE else SPAN // self.kind.unit_tokens)


def families(layout: Layout) -> list[Family]:
    found: dict[tuple[CacheKind, int], list[int]] = {}
    for index, region in enumerate(layout.regions):
        found.setdefault((region.kind, region.num_heads), []).append(index)
    return [
        Family(*alike, indices, int(layout.head_bytes[indices].sum()))
        for alike, indices in found.items()
    ]


def names_for(layout: Layout, fingerprint: str) -> ObjectNames:
    def parts(is_prefix: bool) -> tuple[str, ...]:
        return tuple(
            part
            for family in families(layout)
            if family.kind.is_prefix == is_prefix
            for head in range(family.num_heads)
            for part in family.parts(head)
        )

    return ObjectNames(fingerprint, parts(True), parts(False))
