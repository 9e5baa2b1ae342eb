"""Reading K3's answer as it arrives, in one pass. A whole answer is a stream of one piece.

An opener ends whatever was open before it, so a missing closer loses nothing.
"""

import json
import re
from dataclasses import dataclass, field

import orjson

from gateway.k3.markup import CLOSE, END, OPEN, SEP, reveal

_CONTROL = re.compile(f"([{OPEN}-{END}])")
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


@dataclass
class CallPiece:
    index: int
    name: str | None
    """Set in a call's first piece."""
    arguments: str = ""


@dataclass
class Piece:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class AnswerReader:
    def __init__(self, is_thinking: bool) -> None:
        self._channel = "think" if is_thinking else "response"
        self._tag_kind, self._tag = "", ""
        self._num_calls, self._is_in_call = 0, False
        self._lead = ""  # what precedes the call's next argument; empty if its JSON came whole
        self._value_kind, self._value = "", ""
        self._piece = Piece()

    @property
    def is_thinking(self) -> bool:
        return self._channel == "think"

    @property
    def is_in_call(self) -> bool:
        return self._is_in_call

    def read(self, text: str, is_whole: bool = False) -> Piece:
        """`is_whole`: the model ended the answer. A call that was cut off stays invalid JSON."""
        self._piece = Piece()
        for index, part in enumerate(_CONTROL.split(text)):
            if index % 2:
                self._on_control(part)
            elif self._tag_kind:
                self._tag += part
            elif part:
                self._on_text(part)
        if is_whole:
            self._end_call()
        return self._piece

    def _on_control(self, control: str) -> None:
        kind, tag = self._tag_kind, self._tag
        self._tag_kind, self._tag = control if control in (OPEN, CLOSE) else "", ""
        if control != SEP or not kind:
            return
        name, _, rest = reveal(tag).strip().partition(" ")
        if kind == OPEN:
            pairs = _ATTRIBUTE.findall(rest)
            self._open(name, {k: v.replace("&quot;", '"').replace("&amp;", "&") for k, v in pairs})
        elif name in ("argument", "json"):
            self._end_value()
        else:
            self._end_call()
            self._channel = "tools" if name in ("call", "tools") else "response"

    def _open(self, name: str, attributes: dict[str, str]) -> None:
        if name in ("argument", "json"):
            self._end_value()
            if self._is_in_call and self._lead:
                self._begin_value(name, attributes)
            return
        self._end_call()
        self._channel = "tools" if name == "call" else name
        if name == "call" and attributes.get("tool"):
            self._piece.calls.append(CallPiece(self._num_calls, attributes["tool"]))
            self._num_calls, self._is_in_call, self._lead = self._num_calls + 1, True, "{"

    def _begin_value(self, name: str, attributes: dict[str, str]) -> None:
        if name == "json":
            if self._lead == "{":
                self._value_kind, self._lead = "raw", ""
            return
        self._write(f"{self._lead}{_quote(attributes.get('key', ''))}: ")
        self._lead = ", "
        if attributes.get("type", "string") == "string":
            self._value_kind = "string"
            self._write('"')
        else:
            self._value_kind = "typed"

    def _on_text(self, text: str) -> None:
        if self._value_kind == "string":
            self._write(_quote(text)[1:-1])
        elif self._value_kind == "raw":
            self._write(text)
        elif self._value_kind == "typed":
            self._value += text
            # An array or an object can be long, so it goes out as it comes, unchecked.
            if self._value.lstrip().startswith(("[", "{")):
                self._write(self._value)
                self._value_kind, self._value = "raw", ""
        elif self._channel == "think":
            self._piece.reasoning += text
        elif self._channel != "tools":
            self._piece.content += text

    def _end_value(self) -> None:
        if self._value_kind == "string":
            self._write('"')
        elif self._value_kind == "typed":
            try:
                orjson.loads(self._value)
                self._write(self._value)
            except orjson.JSONDecodeError:
                self._write(_quote(self._value))
        self._value_kind, self._value = "", ""

    def _end_call(self) -> None:
        if self._is_in_call:
            self._end_value()
            self._write({"{": "{}", ", ": "}", "": ""}[self._lead])
            self._is_in_call = False

    def _write(self, arguments: str) -> None:
        calls = self._piece.calls
        if not calls:
            calls.append(CallPiece(self._num_calls - 1, None))
        calls[-1].arguments += arguments


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
