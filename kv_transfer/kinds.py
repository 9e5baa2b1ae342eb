"""The kinds of cache that a layer can have, and what of each belongs to a snapshot."""

from dataclasses import dataclass
from typing import ClassVar

from cluster_api.keys import CHUNK_TOKENS


@dataclass(frozen=True)
class CacheKind:
    """A *unit* is the least of one head that can move alone."""

    letter: ClassVar[str]
    """Begins the names of its objects in the pool."""
    is_prefix: ClassVar[bool]
    """Whether a longer snapshot contains it. If not, it serves exactly one position."""
    unit_tokens: ClassVar[int] = 1

    @property
    def trait(self) -> bool | str:
        """Its share of the fingerprint. Pool entries are stored under that, so it never changes."""
        raise NotImplementedError

    def tokens(self, num_tokens: int) -> range:
        """The tokens whose entries the snapshot of `num_tokens` holds."""
        return range(num_tokens)

    def pages(self, num_tokens: int, block_size: int) -> range:
        """The columns of a request's block table that hold those."""
        return range(self.tokens(num_tokens).start // block_size, -(-num_tokens // block_size))

    def units(self, rows: range, num_tokens: int) -> range:
        """What travels with these rows of a snapshot. They begin at a chunk's edge."""
        if not self.is_prefix:
            rows = self.tokens(num_tokens) if rows.stop == num_tokens else range(0)
        size = self.unit_tokens
        return range(rows.start // size, -(-rows.stop // size)) if rows else range(0)


@dataclass(frozen=True)
class TokenRows(CacheKind):
    """Full attention and MLA: a row for every token."""

    letter, is_prefix = "r", True

    @property
    def trait(self) -> bool:
        return False


@dataclass(frozen=True)
class PackedPages(CacheKind):
    """K3.1's indexer: 64 tokens' values and then their scales, so a page moves whole."""

    letter, is_prefix, unit_tokens = "p", True, CHUNK_TOKENS

    @property
    def trait(self) -> str:
        return "packed"


@dataclass(frozen=True)
class SlidingWindow(CacheKind):
    """Rows for the last `reach` tokens. The engine frees the pages before them."""

    reach: int
    letter, is_prefix = "w", False

    @property
    def trait(self) -> str:
        return f"window of {self.reach}"

    def tokens(self, num_tokens: int) -> range:
        return range(max(0, num_tokens - self.reach), num_tokens)


@dataclass(frozen=True)
class RecurrentState(CacheKind):
    """KDA, Gated DeltaNet and Mamba2: one unit for each head, which every token overwrites."""

    letter, is_prefix = "s", False

    @property
    def trait(self) -> bool:
        return True

    def tokens(self, num_tokens: int) -> range:
        return range(num_tokens - 1, num_tokens)


ROWS, PACKED, STATE = TokenRows(), PackedPages(), RecurrentState()
