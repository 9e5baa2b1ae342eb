"""K3's chat format, as a list of control tokens and pieces of text.

The elements are K3's, so vLLM's parsers and grammars apply. The wording of the built-in system
messages is this project's own: an untrained model reads none of it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from k3_cpu.checkpoints.vocabulary import CLOSE, END_OF_MESSAGE, IMAGE, OPEN, SEP, control_id

Piece = int | str
"""A control token's id, or text that is tokenised alone and never as a control token."""
Message = Mapping[str, Any]

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    dict: "object",
    list: "array",
    type(None): "null",
}


def render_chat(
    messages: Sequence[Message],
    tools: Sequence[Any] | None = None,
    add_generation_prompt: bool = True,
    thinking: bool = True,
    thinking_effort: str | None = None,
    tool_choice: Any = None,
    response_format: Mapping[str, Any] | None = None,
    **unused: Any,
) -> Iterator[Piece]:
    if tools:
        yield from _notice("tool-declare", f"Tools: {_canonical(tools)}")
    if thinking and thinking_effort:
        yield from _notice("thinking-effort", f"Effort: {thinking_effort}")
    calls: list[Message] = []
    num_results = 0
    for message in messages:
        role = message["role"]
        if role == "assistant":
            calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
            num_results = 0
            yield from _message(_answer(message, calls, thinking), **_speaker(message))
        elif role == "tool":
            called = calls[num_results]["name"] if num_results < len(calls) else None
            name = message.get("tool") or message.get("name") or called
            if name is None:
                raise ValueError("a tool message must answer a tool call or name its tool")
            num_results += 1
            yield from _message(_content(message), role=role, tool=name, index=num_results)
        elif role == "system" and message.get("tools"):
            yield from _notice("tool-declare", f"More tools: {_canonical(message['tools'])}")
        elif role in ("system", "user"):
            yield from _message(_content(message), **_speaker(message))
        else:
            raise ValueError(f"K3's chat format has no role {role!r}")
    if tool_choice in ("required", "none"):
        yield from _notice("tool-choice", f"Tool use: {tool_choice}")
    if response_format and response_format.get("type") in ("json_object", "json_schema"):
        wrapper = response_format.get("json_schema") or {}
        schema = wrapper.get("schema") or wrapper.get("json_schema") or {}  # vLLM's name for it
        yield from _notice("response-format", f"Answer in JSON: {_canonical(schema)}")
    if add_generation_prompt:
        yield from _open("message", role="assistant")
        yield from _open("think" if thinking else "response")


def _canonical(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def _open(tag: str, **attributes: object) -> Iterator[Piece]:
    yield from (control_id(OPEN), tag)
    for name, value in attributes.items():
        escaped = str(value).replace("&", "&amp;").replace('"', "&quot;")
        yield f' {name}="{escaped}"'
    yield control_id(SEP)


def _element(tag: str, body: Iterable[Piece], **attributes: object) -> Iterator[Piece]:
    yield from _open(tag, **attributes)
    yield from body
    yield from (control_id(CLOSE), tag, control_id(SEP))


def _message(body: Iterable[Piece], **attributes: object) -> Iterator[Piece]:
    yield from _element("message", body, **attributes)
    yield control_id(END_OF_MESSAGE)


def _notice(kind: str, text: str) -> Iterator[Piece]:
    return _message([text], role="system", type=kind)


def _speaker(message: Message) -> dict[str, str]:
    return {key: message[key] for key in ("role", "name") if message.get(key)}


def _content(message: Message) -> Iterator[Piece]:
    content = message.get("content") or ()
    if isinstance(content, str):
        yield content
        return
    for part in content:
        yield control_id(IMAGE) if part["type"] in ("image", "image_url") else part["text"]


def _answer(message: Message, calls: list[Message], thinking: bool) -> Iterator[Piece]:
    if thinking:
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        yield from _element("think", [reasoning] if reasoning.strip() else [])
    yield from _element("response", _content(message))
    if calls:
        elements = (
            _element("call", _arguments(call.get("arguments")), tool=call["name"], index=index)
            for index, call in enumerate(calls, start=1)
        )
        yield from _element("tools", (piece for element in elements for piece in element))


def _arguments(arguments: str | Mapping[str, Any] | None) -> Iterator[Piece]:
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    except json.JSONDecodeError:
        yield from _element("json", [str(arguments)], type="object")
        return
    if not isinstance(parsed, Mapping):
        raise ValueError("a tool call's arguments must be a JSON object")
    for key, value in parsed.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        yield from _element("argument", [text], key=key, type=_JSON_TYPES[type(value)])
