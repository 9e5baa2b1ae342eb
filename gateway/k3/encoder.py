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
from typing import Any

import orjson
from cachetools import LRUCache

from gateway.conversation import Message
from gateway.token_ids import as_list

Options = dict[str, Any]
Encode = Callable[..., list[int]]
"""A tokenizer's `apply_chat_template`, set to return ids."""

_HEAD_OPTIONS = ("tools", "thinking_effort")
_TAIL_OPTIONS = ("tool_choice", "response_format", "add_generation_prompt")
# Goes before a group, and is cut off with whatever the encoder puts at a prompt's start.
_ANCHOR = {"role": "user", "content": "."}
_ENTRY_BYTES = 300  # a key, an array's header and the cache's own records


@dataclass(frozen=True)
class Encoded:
    token_ids: list[int]
    num_system_tokens: int
    num_tail_tokens: int


@dataclass(frozen=True)
class _ChatPart:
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

    async def __call__(self, messages: list[Message], options: Options, tenant: str) -> Encoded:
        """Tenants share no entry: the time that a prompt takes would tell of another's."""
        shared = {k: v for k, v in options.items() if k not in _HEAD_OPTIONS + _TAIL_OPTIONS}
        shared["add_generation_prompt"] = False
        head, tail = (
            shared | {name: options[name] for name in names if name in options}
            for names in (_HEAD_OPTIONS, _TAIL_OPTIONS)
        )
        system, *groups = split_groups(messages)
        parts = [
            _ChatPart(system, head, True),
            *(_ChatPart(g, shared) for g in groups),
            _ChatPart([], tail),
        ]
        keys = [_key(tenant, part) for part in parts]
        found = {key: ids for key in keys if (ids := self._cache.get(key)) is not None}
        if missing := {k: part for k, part in zip(keys, parts, strict=True) if k not in found}:
            made = await asyncio.to_thread(self._encode_parts, list(missing.values()), shared)
            for key, ids in zip(missing, made, strict=True):
                found[key] = ids
                if _size_of(ids) <= self._cache.maxsize:
                    self._cache[key] = ids
        whole = as_list(b"".join(found[key] for key in keys))
        has_system = bool(system or options.get("tools"))
        return Encoded(whole, len(found[keys[0]]) * has_system, len(found[keys[-1]]))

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


def _key(tenant: str, part: _ChatPart) -> bytes:
    # The encoder sorts the keys of schemas, but keeps the order of a call's arguments.
    options = orjson.dumps([tenant, part.is_head, part.options], option=orjson.OPT_SORT_KEYS)
    return sha256(options + orjson.dumps(part.messages)).digest()


def _size_of(ids: "array[int]") -> int:
    return len(ids) * ids.itemsize + _ENTRY_BYTES
