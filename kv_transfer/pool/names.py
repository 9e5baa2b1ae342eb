"""The pool's format: which objects make an entry, and what each is called.

    baton/VERSION/FINGERPRINT/PART/NUM_TOKENS/KEY/PARENT

An object holds one head of every layer, so any topology can read what any other wrote. Rows come
in chunks that name the chunk before them, and all entries that share a prefix share its chunks.
The names alone therefore tell which entries are whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

POOL_FORMAT = 1
MARKER = "entry"
"""The part, with no bytes of its own, that says where a snapshot ends."""


class ChainLink(NamedTuple):
    """The first `num_tokens` tokens. `parent` is the key of the whole chunks before its own."""

    num_tokens: int
    key: bytes
    parent: bytes


def part_name(is_state: bool, num_heads: int, head: int) -> str:
    return f"{'s' if is_state else 'r'}{head}of{num_heads}"


@dataclass(frozen=True)
class ObjectNames:
    fingerprint: str
    row_parts: Sequence[str]
    state_parts: Sequence[str]
    chunk_tokens: int

    @property
    def prefix(self) -> str:
        return f"baton/{POOL_FORMAT}/{self.fingerprint}/"

    def of(self, part: str, link: ChainLink) -> str:
        return f"{self.prefix}{part}/{link.num_tokens}/{link.key.hex()}/{link.parent.hex()}"

    def row_links(self, end: ChainLink, chain: Sequence[bytes]) -> list[ChainLink]:
        """`end` is the snapshot's own link, whose parent is its anchor."""
        size = self.chunk_tokens
        links = [ChainLink(i * size, chain[i], chain[i - 1]) for i in range(1, len(chain))]
        return [*links, end] if end.num_tokens % size else links

    def of_entry(self, end: ChainLink, chain: Sequence[bytes]) -> list[str]:
        rows = [self.of(p, link) for link in self.row_links(end, chain) for p in self.row_parts]
        return [*(self.of(part, end) for part in (MARKER, *self.state_parts)), *rows]

    def whole_entries(self, listed: Iterable[str]) -> list[ChainLink]:
        """Those whose state and rows are all among the `listed` names."""
        parts: dict[ChainLink, set[str]] = {}
        for part, link in self._parse(listed):
            parts.setdefault(link, set()).add(part)
        with_rows, needed = set[bytes](), {MARKER, *self.state_parts}
        for link in sorted(parts):
            has_earlier = link.num_tokens <= self.chunk_tokens or link.parent in with_rows
            if has_earlier and parts[link].issuperset(self.row_parts):
                with_rows.add(link.key)
        return [link for link, found in parts.items() if link.key in with_rows and found >= needed]

    def _parse(self, listed: Iterable[str]) -> Iterator[tuple[str, ChainLink]]:
        prefix = self.prefix
        for name in listed:
            if name.startswith(prefix):
                try:
                    part, num_tokens, key, parent = name.removeprefix(prefix).split("/")
                    link = ChainLink(int(num_tokens), bytes.fromhex(key), bytes.fromhex(parent))
                except ValueError:
                    continue
                if 0 < link.num_tokens < 1 << 32:
                    yield part, link
