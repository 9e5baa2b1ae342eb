"""Recognising the part of a chat that an earlier turn has read, so that it is not read again.

    | system, user | assistant, results | ... | assistant, results | assistant, results |
                     first                      the last turn's last  this turn's last
                     `------ skipped ---------'

Nothing that follows an assistant message changes the ids before it. The messages after it need
only the names of the earlier calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import orjson
from blake3 import blake3
from cachetools import LRUCache

from gateway.conversation import is_answer
from gateway.k3.encoder import ChatEncoder, Group, Options, group_scope

_MAX_NEW_ANSWERS = 3  # a turn adds one, unless some turns went to another process
_ENTRY_BYTES, _GROUP_BYTES, _CALL_BYTES = 500, 80, 150


@dataclass
class History:
    """What is known of one request's messages. By default, nothing."""

    skipped: range = range(0)
    """The places of the messages that need no reading."""
    groups: Sequence[Group] = ()
    """Their ids."""
    call_names: dict[str, str] = field(default_factory=dict)
    """By call id. The request's own copy, to which `label_results` adds."""
    old_key: bytes | None = None
    new_key: bytes | None = None


@dataclass(frozen=True)
class _KeptHistory:
    group_keys: Sequence[bytes]
    call_names: dict[str, str]


class HistoryIndex:
    """Owns an entry for each recent chat, under a hash of its messages as they were sent.

    Only the event loop calls it. The ids stay in the encoder's cache, and tenants share no entry.
    """

    def __init__(self, encoder: ChatEncoder, capacity_bytes: int) -> None:
        self._encoder = encoder
        self._kept = LRUCache[bytes, _KeptHistory](capacity_bytes, _size_of)

    @property
    def used_bytes(self) -> int:
        return int(self._kept.currsize)

    def find(self, given: Sequence[Any], options: Options, tenant: str) -> History:
        """`given` has not been checked."""
        keys = _hash_answers(given, group_scope(tenant, options))
        new_key = keys[-1][1] if keys else None
        for skipped, key in reversed(keys):
            if (kept := self._kept.get(key)) and (groups := self._encoder.find(kept.group_keys)):
                return History(skipped, groups, kept.call_names.copy(), key, new_key)
        return History(new_key=new_key)

    def keep(self, history: History, group_keys: Sequence[bytes]) -> None:
        """In place of the last turn's. Only for a chat with no image, and nothing left out."""
        if history.old_key:
            self._kept.pop(history.old_key, None)
        kept = _KeptHistory(group_keys, history.call_names)
        if history.new_key and group_keys and _size_of(kept) <= self._kept.maxsize:
            self._kept[history.new_key] = kept


def _hash_answers(given: Sequence[Any], scope: bytes) -> list[tuple[range, bytes]]:
    """For the last assistant messages: the places from the first one up to each, and a key.

    The key covers that message too, because its calls are among the names.
    """
    first = next((place for place, each in enumerate(given) if is_answer(each)), len(given))
    if any(isinstance(each, dict) and "tool_call_id" in each for each in given[:first]):
        return []  # that result would be named after a later call
    answers = (place for place in range(len(given) - 1, first, -1) if is_answer(given[place]))
    hasher, start, keys = blake3(scope), first, []
    for place in sorted(islice(answers, _MAX_NEW_ANSWERS + 1)):
        try:
            text = orjson.dumps(given[start : place + 1])
        except orjson.JSONEncodeError:  # vLLM has made an item of Responses into an object
            return []
        hasher.update(memoryview(text)[1:-1]).update(b",")  # the same wherever the list is cut
        keys.append((range(first, place), hasher.digest()))
        start = place + 1
    return keys


def _size_of(kept: _KeptHistory) -> int:
    names = kept.call_names
    num_chars = sum(map(len, names)) + sum(map(len, names.values()))
    return _ENTRY_BYTES + _GROUP_BYTES * len(kept.group_keys) + _CALL_BYTES * len(names) + num_chars
