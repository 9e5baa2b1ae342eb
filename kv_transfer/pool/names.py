"""The pool's formats: which objects make an entry, and what each is called.

    baton/VERSION/FINGERPRINT/PART/NUM_TOKENS/KEY/PARENT

An object holds one head of every layer, so any topology can read what any other wrote. Rows come
in spans that name the span before them, and all entries that share a prefix share its spans.
The names alone therefore tell which entries are whole. Workers write format 2, and read both.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cluster_api.keys import CHUNK_TOKENS

POOL_FORMAT = 2
SPAN_TOKENS = {2: 512, 1: 64}
"""By format, the newest first: the most rows in one object."""
MARKER = "entry"
"""The part, with no bytes of its own, that says where a snapshot ends."""
_TURN_PARTS = ("prompt", "answer")


class ChainLink(NamedTuple):
    """The first `num_tokens` tokens. `parent` is the key of the whole spans before a link of rows,
    and the anchor of any other."""

    num_tokens: int
    key: bytes
    parent: bytes


class PooledSnapshot(NamedTuple):
    end: ChainLink
    version: int = POOL_FORMAT
    history: ChainLink | None = None
    """Where the history of its turn ends. An entry without one is never superseded."""
    is_answer: bool = False


@dataclass(frozen=True)
class ObjectNames:
    fingerprint: str
    row_parts: tuple[str, ...]
    state_parts: tuple[str, ...]
    version: int = POOL_FORMAT

    @property
    def prefix(self) -> str:
        return f"baton/{self.version}/{self.fingerprint}/"

    @property
    def span_tokens(self) -> int:
        return SPAN_TOKENS[self.version]

    def in_format(self, version: int) -> "ObjectNames":
        return replace(self, version=version)

    def of(self, part: str, link: ChainLink) -> str:
        return f"{self.prefix}{part}/{link.num_tokens}/{link.key.hex()}/{link.parent.hex()}"

    def row_links(self, end: ChainLink, chain: Sequence[bytes]) -> list[ChainLink]:
        """`end` is the snapshot's own link, and `chain` the keys of its whole chunks."""
        size = self.span_tokens
        keys = chain[:: size // CHUNK_TOKENS]
        links = [ChainLink(i * size, keys[i], keys[i - 1]) for i in range(1, len(keys))]
        return [*links, end._replace(parent=keys[-1])] if end.num_tokens % size else links

    def of_entry(self, end: ChainLink, chain: Sequence[bytes]) -> list[str]:
        """The marker, then all else that a read needs."""
        rows = [self.of(p, link) for link in self.row_links(end, chain) for p in self.row_parts]
        return [*(self.of(part, end) for part in (MARKER, *self.state_parts)), *rows]

    def of_labels(self, entry: PooledSnapshot) -> list[str]:
        """The objects without bytes: the marker, and the one that says whose turn it was."""
        names = [self.of(MARKER, entry.end)]
        if entry.history:
            part = f"{_TURN_PARTS[entry.is_answer]}.{entry.end.key.hex()}"
            names.append(self.of(part, entry.history))
        return names

    def of_unshared(self, entry: PooledSnapshot, last_span: bytes) -> list[str]:
        """What no other entry needs, the marker first. `last_span` is the last whole one's key."""
        end, tail = entry.end, self.row_parts if entry.end.num_tokens % self.span_tokens else ()
        rows = [self.of(part, end._replace(parent=last_span)) for part in tail]
        return [*self.of_labels(entry), *(self.of(part, end) for part in self.state_parts), *rows]

    def whole_entries(self, listed: Sequence[str]) -> list[PooledSnapshot]:
        """Those, of any format, whose state and rows are all among the `listed` names."""
        found: dict[bytes, PooledSnapshot] = {}
        for names in map(self.in_format, reversed(SPAN_TOKENS)):
            prefix = names.prefix
            own = {name[len(prefix) :] for name in listed if name.startswith(prefix)}
            found |= {entry.end.key: entry for entry in names._whole_among(own)}
        return list(found.values())

    def _whole_among(self, names: set[str]) -> Iterable[PooledSnapshot]:
        """Nearly all names are of rows and states, so those stay text: parsing them is slow."""
        first_rows = f"{self.row_parts[0]}/" if self.row_parts else "/"
        places = (name[len(first_rows) :] for name in names if name.startswith(first_rows))
        rows = {place[-65:-33]: place for place in places}  # by the 32 digits of its key
        labels = [name.partition("/") for name in names if name.startswith((MARKER, *_TURN_PARTS))]
        turns = {part.partition(".")[2]: (part, place) for part, _, place in labels}
        has_rows: dict[str, bool] = {}
        for part, _, place in labels:
            if part == MARKER and (end := _parse(place)):
                key = end.key.hex()
                has_state = all(f"{each}/{place}" in names for each in self.state_parts)
                if has_state and (not self.row_parts or self._has_rows(key, rows, names, has_rows)):
                    turn, history = turns.get(key, ("", ""))
                    yield PooledSnapshot(
                        end, self.version, _parse(history), turn.startswith("answer")
                    )

    def _has_rows(
        self, key: str, rows: dict[str, str], names: set[str], known: dict[str, bool]
    ) -> bool:
        """Walk back to the first span, or to one in `known`, which learns the spans passed."""
        passed, is_whole = [], False
        while key not in known:
            known[key], place = False, rows.get(key)
            passed.append(key)
            if place is None or not all(f"{part}/{place}" in names for part in self.row_parts[1:]):
                break
            num_tokens, key = place.partition("/")[0], place[-32:]
            if num_tokens.isdecimal() and int(num_tokens) <= self.span_tokens:
                is_whole = True
                break
        else:
            is_whole = known[key]
        known.update(dict.fromkeys(passed, is_whole))
        return is_whole


def purge_record(fingerprint: str) -> str:
    """The object that holds the time of the last purge, for members that have files to delete."""
    return f"baton/purged/{fingerprint}"


def _parse(place: str) -> ChainLink | None:
    try:
        num_tokens, key, parent = place.split("/")
        link = ChainLink(int(num_tokens), bytes.fromhex(key), bytes.fromhex(parent))
    except ValueError:
        return None
    return link if 0 < link.num_tokens < 1 << 32 else None
