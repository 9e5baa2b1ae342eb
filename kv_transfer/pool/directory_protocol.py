"""The lines of JSON between the pool's directory and a worker.

worker:     a `Subscription`, then an `Update` whenever it has written or removed an entry
directory:  a `Bulletin` and an `Update`: at first with every entry, then with what has changed
"""

from dataclasses import asdict
from typing import Any, NamedTuple

import orjson

from kv_transfer.pool.names import ChainLink, ObjectNames, PooledSnapshot

Update = dict[bytes, PooledSnapshot | None]
"""By key: the entry, or None if it has left."""


class Subscription(NamedTuple):
    names: ObjectNames
    period_seconds: float

    def encode(self) -> bytes:
        return _line([asdict(self.names), self.period_seconds])

    @classmethod
    def decode(cls, line: bytes) -> "Subscription":
        names, period_seconds = orjson.loads(line)
        parts = tuple(names["row_parts"]), tuple(names["state_parts"])
        return cls(ObjectNames(names["fingerprint"], *parts), float(period_seconds))


class Bulletin(NamedTuple):
    is_up: bool
    is_whole: bool = False
    """Whether the update has every entry, so that any other has left."""
    is_for_routers: bool = True
    """Whether this worker is one of the few that pass the update on."""
    num_heard: int = 0
    """Of this worker's own updates."""

    def encode(self) -> bytes:
        return _line(list(self))

    @classmethod
    def decode(cls, line: bytes) -> "Bulletin":
        return cls(*orjson.loads(line))


def encode_update(update: Update) -> bytes:
    return _line({key.hex(): entry and _to_json(entry) for key, entry in update.items()})


def decode_update(line: bytes) -> Update:
    found = orjson.loads(line).items()
    return {bytes.fromhex(key): entry and _from_json(*entry) for key, entry in found}


def _to_json(entry: PooledSnapshot) -> list[Any]:
    end, history = (
        link and [link.num_tokens, link.key.hex(), link.parent.hex()]
        for link in (entry.end, entry.history)
    )
    return [end, entry.version, history, entry.is_answer]


def _from_json(
    end: list[Any], version: int, history: list[Any] | None, is_answer: bool
) -> PooledSnapshot:
    return PooledSnapshot(_link(*end), version, _link(*history) if history else None, is_answer)


def _link(num_tokens: int, key: str, parent: str) -> ChainLink:
    return ChainLink(int(num_tokens), bytes.fromhex(key), bytes.fromhex(parent))


def _line(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
