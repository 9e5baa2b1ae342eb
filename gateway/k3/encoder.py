"""A chat's token ids from the checkpoint's own encoder, which sees each message only once.

    | tools, effort, system | user | assistant, its tools' results | ... | notices, opener |
      head                    group  group                                 tail

K3 tokenises each piece of a message alone, so a group's ids do not depend on its neighbours.
"""

import asyncio
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

import orjson
from cachetools import LRUCache

from gateway.conversation import Message

Options = dict[str, Any]
Encode = Callable[..., list[int]]
"""A tokenizer's `apply_chat_template`, set to return ids."""
Group = tuple[bytes, "array[int]"]
"""A group's key in the cache, and its ids."""

_HEAD_OPTIONS = ("tools", "thinking_effort")
_TAIL_OPTIONS = ("tool_choice", "response_format", "add_generation_prompt")
# Goes before a group, and is cut off with whatever the encoder puts at a prompt's start.
_ANCHOR = {"role": "user", "content": "."}
_ENTRY_BYTES = 300  # a key, an array's header and the cache's own records


@dataclass(frozen=True)
class Encoded:
    token_ids: "array[int]"
    """Packed: an object for each token of a long history would cost more than all the rest."""
    num_system_tokens: int
    num_tail_tokens: int
    settled_keys: Sequence[bytes] = ()
    """Of the groups from the first assistant message up to the last, which is not among them."""


class _ChatPart(NamedTuple):
    messages: Sequence[Message]
    options: Options
    is_head: bool = False


class ChatEncoder:
    """Owns the ids of recent groups. Its result always equals `encode` on the whole chat.

    Only the event loop calls it and touches the cache. `encode` itself runs on other threads.
    """

    def __init__(self, encode: Encode, capacity_bytes: int) -> None:
        self._encode = encode
        self._cache = LRUCache[bytes, "array[int]"](capacity_bytes, _size_of)

    @property
    def used_bytes(self) -> int:
        return int(self._cache.currsize)

    def find(self, keys: Sequence[bytes]) -> list[Group] | None:
        """None if any of them has been evicted."""
        try:
            return [(key, self._cache[key]) for key in keys]
        except KeyError:
            return None

    async def __call__(
        self, messages: list[Message], options: Options, tenant: str, skipped: Sequence[Group] = ()
    ) -> Encoded:
        """`skipped` go before the first assistant message.

        Tenants share no entry: the time that a prompt takes would tell of another's.
        """
        shared = _shared_options(options)
        head, tail = (
            shared | {name: options[name] for name in names if name in options}
            for names in (_HEAD_OPTIONS, _TAIL_OPTIONS)
        )
        system, *groups = split_groups(messages)
        first, last = _ChatPart(system, head, True), _ChatPart([], tail)
        scope = group_scope(tenant, options)
        keys = [
            _key(_scope(tenant, first), system),
            *(_key(scope, group) for group in groups),
            _key(_scope(tenant, last), []),
        ]
        found = {key: ids for key in keys if (ids := self._cache.get(key)) is not None}
        if places := {key: place for place, key in enumerate(keys) if key not in found}:
            ends = {0: first, len(keys) - 1: last}
            parts = [ends.get(i) or _ChatPart(groups[i - 1], shared) for i in places.values()]
            made = await asyncio.to_thread(self._encode_parts, parts, shared)
            for key, ids in zip(places, made, strict=True):
                found[key] = ids
                if _size_of(ids) <= self._cache.maxsize:
                    self._cache[key] = ids
        answers = [i for i, group in enumerate(groups, 1) if group[0]["role"] == "assistant"] or [1]
        start, end = answers[0], answers[-1] + len(skipped)
        keys[start:start] = [key for key, _ in skipped]
        found.update(skipped)
        whole = array("I", b"".join(map(found.__getitem__, keys)))
        has_system = bool(system or options.get("tools"))
        num_system_tokens = len(found[keys[0]]) * has_system
        return Encoded(whole, num_system_tokens, len(found[keys[-1]]), keys[start:end])

    def _encode_parts(self, parts: list[_ChatPart], shared: Options) -> list["array[int]"]:
        num_leading = len(self._encode([_ANCHOR], **shared))
        num_anchor = len(self._encode([_ANCHOR, _ANCHOR], **shared)) - num_leading
        return [
            array("I", self._encode([*part.messages, _ANCHOR], **part.options)[:-num_anchor])
            if part.is_head
            else array("I", self._encode([_ANCHOR, *part.messages], **part.options)[num_leading:])
            for part in parts
        ]


def split_groups(messages: list[Message]) -> list[list[Message]]:
    """The leading system messages, then the rest. A result stays with the call that it answers."""
    groups: list[list[Message]] = [[]]
    turn = None  # the group of the last assistant message, or of the results before any
    for message in messages:
        role = message["role"]
        if role == "system" and len(groups) == 1:
            groups[0].append(message)
        elif role == "tool" and turn is not None:
            for between in groups[turn + 1 :]:
                groups[turn] += between
            del groups[turn + 1 :]
            groups[turn].append(message)
        else:
            groups.append([message])
            turn = len(groups) - 1 if role in ("assistant", "tool") else turn
    return groups


def group_scope(tenant: str, options: Options) -> bytes:
    """A hash of all that a group's entry depends on, besides its messages."""
    return _scope(tenant, _ChatPart([], _shared_options(options)))


def _shared_options(options: Options) -> Options:
    shared = {k: v for k, v in options.items() if k not in _HEAD_OPTIONS + _TAIL_OPTIONS}
    return shared | {"add_generation_prompt": False}


def _scope(tenant: str, part: _ChatPart) -> bytes:
    # The encoder sorts the keys of schemas, but keeps the order of a call's arguments.
    options = orjson.dumps([tenant, part.is_head, part.options], option=orjson.OPT_SORT_KEYS)
    return sha256(options).digest()


def _key(scope: bytes, messages: Sequence[Message]) -> bytes:
    return sha256(scope + orjson.dumps(messages)).digest()


def _size_of(ids: "array[int]") -> int:
    return len(ids) * ids.itemsize + _ENTRY_BYTES
