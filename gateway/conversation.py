"""Every API's messages end here, in one checked form.

A client sends its history again with every turn, so refusing a part of it would end the session.
What a model cannot read is refused only in the user's newest message. Anywhere else a notice takes
its place, and it is named in `ignored`.
"""

import json
from collections.abc import Sequence
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import orjson

from cluster_api.config.gateway import GatewayConfig
from gateway.errors import invalid
from gateway.sliced_json import load_json_string

Message = dict[str, Any]
"""Chat Completions' form. `content` is a string, or a list of `text`, `image_url` and `document`
parts. Coming in, a message may say in `at` where its own API had it."""

_BILLING_LINE = "x-anthropic-billing-header"
_ROLES = {"developer": "system", "function": "tool", "model": "assistant"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}
_TEXT_KEYS = {"refusal": "refusal", "tool_reference": "name"} | dict.fromkeys(
    ("text", "input_text", "output_text"), "text"
)
_FILE_FIELDS = ("file_data", "filename")
_NOT_FETCHED = "is not fetched: send a data: URL, or list its host in gateway.image_domains"
_THOUGHT_PARTS = {"thinking", "reasoning", "reasoning_text", "redacted_thinking"}
_THOUGHT_FIELDS = ("reasoning_details", "thinking_blocks")
_RARE_FIELDS = {"name", "tools", "audio", "function_call", *_THOUGHT_FIELDS}
_SURELY_PARSED_CHARS = 500


def without_billing_line(text: str) -> str:
    """Claude Code starts its system prompt with a line that differs in every request."""
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text


def notice(what: str) -> dict[str, Any]:
    """The part that tells the model of something that it cannot read."""
    return {"type": "text", "text": f"[Left out: {what}]"}


def is_part(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def is_answer(given: Any) -> bool:
    """Whether a message, checked or not, is the assistant's."""
    return isinstance(given, dict) and given.get("role") in ("assistant", "model")


def as_result(content: Any) -> str | list[Any]:
    """A tool's text or parts. Any other value that it returned is shown as JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(p, str) or is_part(p) for p in content):
        return content
    return json.dumps(content, ensure_ascii=False)


def parts_of(messages: Sequence[Message], kind: str) -> list[dict[str, Any]]:
    lists = (message["content"] for message in messages if type(message["content"]) is list)
    return [part for parts in lists for part in parts if part["type"] == kind]


def images_of(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return parts_of(messages, "image_url")


def newest_request(messages: Sequence[Any]) -> Any:
    """The user's message that this turn answers, if it answers one."""
    for message in reversed(messages):
        if not isinstance(message, dict) or message.get("role") not in ("system", "developer"):
            return message if isinstance(message, dict) and message.get("role") == "user" else None
    return None


class ConversationReader:
    """Reads one request's messages, and names in `ignored` what it leaves out."""

    def __init__(self, config: GatewayConfig, takes_images: bool, ignored: set[str]) -> None:
        self._config, self._takes_images, self._ignored = config, takes_images, ignored

    def read(self, given: Sequence[Any], skipped: range = range(0)) -> list[Message]:
        """All but those at the places `skipped`. Raises ApiError. `given` is left unchanged."""
        messages, newest = [], newest_request(given)
        for index in chain(range(skipped.start), range(skipped.stop, len(given))):
            each, at = given[index], f"messages[{index}]"
            if not isinstance(each, dict):
                raise invalid(at, "must be an object")
            message = self._read_message(each, each.get("at", at), each is newest)
            if message["role"] != "system":
                messages.append(message)
                continue
            # Two messages, since K3's encoder drops the text of one that declares tools.
            if message["content"] or not _is_idle(each):
                messages.append(message)
            if each.get("tools"):
                messages.append({"role": "system", "content": "", "tools": each["tools"]})
        if not messages:
            raise invalid("messages", "must not be empty")
        if len(images_of(messages)) > (most := self._config.limits.images):
            raise invalid("messages", f"over {most} images (gateway.limits.images)")
        return messages

    def _read_message(self, given: Message, at: str, is_newest: bool) -> Message:
        role = _ROLES.get(_text(given, "role", at))
        if role is None:
            raise invalid(f"{at}.role", f"must be one of {', '.join(_ROLES)}")
        message: Message = {"role": role, "content": given.get("content")}
        if not (message["content"] and isinstance(message["content"], str)):
            self._read_content(given, message, at, is_newest)
        if role == "system":
            message["content"] = _stable(message["content"])
        elif (call_id := given.get("tool_call_id")) not in (None, ""):
            message["tool_call_id"] = str(call_id)
        if reasoning := given.get("reasoning_content") or given.get("reasoning"):
            message["reasoning"] = self._thoughts(reasoning, "messages.reasoning")
        if calls := given.get("tool_calls"):
            if not isinstance(calls, list):
                raise invalid(f"{at}.tool_calls", "must be a list")
            message["tool_calls"] = [_read_call(call, f"{at}.tool_calls") for call in calls]
        if not _RARE_FIELDS.isdisjoint(given):
            self._read_rare_fields(given, message, at)
        if role != "assistant" and ("tool_calls" in message or "reasoning" in message):
            name = "tool_calls" if "tool_calls" in message else "reasoning"
            raise invalid(f"{at}.{name}", "belongs on an assistant message")
        return message

    def _read_content(self, given: Message, message: Message, at: str, is_newest: bool) -> None:
        content = message["content"]
        if message["role"] == "tool":
            content = as_result(content)
        elif not content:
            content = _text(given, "refusal", at) if given.get("refusal") else ""
        elif is_part(content):
            content = [content]
        if isinstance(content, list):
            parts = []
            for index, part in enumerate(content):
                if (
                    message["role"] == "assistant"
                    and is_part(part)
                    and part["type"] in _THOUGHT_PARTS
                ):
                    thought = self._thoughts(part, part["type"])
                    message["reasoning"] = message.get("reasoning", "") + thought
                else:
                    parts.append(self._read_part(part, f"{at}.content[{index}]", is_newest))
            content = parts
        elif not isinstance(content, str):
            raise invalid(f"{at}.content", "must be a string or a list of parts")
        message["content"] = content

    def _read_rare_fields(self, given: Message, message: Message, at: str) -> None:
        if message["role"] != "system" and given.get("tools"):
            raise invalid(f"{at}.tools", f"is not supported on a {message['role']} message")
        if given.get("name"):
            message["name"] = _text(given, "name", at)
        if given.get("audio"):
            self._ignored.add("messages.audio")
        if call := given.get("function_call"):  # before there were tools
            message.setdefault(
                "tool_calls", [_read_call({"function": call}, f"{at}.function_call")]
            )
        for name in _THOUGHT_FIELDS:
            if given.get(name) and message["role"] == "assistant" and not message.get("reasoning"):
                message["reasoning"] = self._thoughts(given[name], f"messages.{name}")

    def _thoughts(self, given: Any, name: str) -> str:
        """The text of reasoning in any server's form. What is encrypted is named as `name`."""
        if isinstance(given, str):
            return given
        if isinstance(given, list):
            return "".join(self._thoughts(each, name) for each in given)
        for key in ("thinking", "text", "summary") if isinstance(given, dict) else ():
            if given.get(key) is not None:
                return self._thoughts(given[key], name)
        self._ignored.add(name)
        return ""

    def _read_part(self, part: Any, at: str, is_newest: bool) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if not isinstance(part, dict):
            raise invalid(at, "must be an object")
        kind = "text" if "text" in part and "type" not in part else _text(part, "type", at)
        if key := _TEXT_KEYS.get(kind):
            return {
                "type": "text",
                "text": "" if part.get(key, "") is None else _text(part, key, at),
            }
        if kind in ("file", "input_file", "document"):
            file = part["file"] if isinstance(part.get("file"), dict) else part
            data, name = (_text(file, k, at) if file.get(k) else "" for k in _FILE_FIELDS)
            return {"type": "document", "kind": kind, "name": name, "data": data}
        if kind in ("image_url", "input_image"):
            image = part.get("image_url") or ""
            url = _text(image, "url", at) if isinstance(image, dict) else str(image)
            if not self._takes_images:
                problem = "this model does not take images"
            elif _may_load(url, self._config.image_domains):
                # Built anew, without the `uuid` that vLLM would take for the image's own digest.
                return {"type": "image_url", "image_url": {"url": url}}
            else:
                problem = _NOT_FETCHED
            kind = "image"
        else:
            problem = f"{kind[:40]!r} is not supported: send text, an image or a document"
        if is_newest:
            raise invalid(at, problem)
        self._ignored.add(kind)
        return notice(f"{kind[:40]} content that cannot be read here")


def _is_idle(given: Message) -> bool:
    """Whether a system message without text was sent only for its tools or its billing line."""
    return bool(given.get("tools")) or _BILLING_LINE in str(given.get("content"))


def _read_call(call: Any, at: str) -> dict[str, Any]:
    if isinstance(call, dict) and isinstance(custom := call.get("custom"), dict):
        call = call | {"function": custom | {"arguments": {"input": custom.get("input", "")}}}
    # Some clients keep the name and the arguments in the call itself.
    if not (isinstance(call, dict) and isinstance(function := call.get("function", call), dict)):
        raise invalid(at, "each must be an object with a `function`")
    if not isinstance(name := function.get("name"), str):
        raise invalid(f"{at}.function.name", "must be a string")
    return {
        "id": "" if call.get("id") is None else str(call["id"]),
        "type": "function",
        "function": {"name": name, "arguments": _as_arguments(function.get("arguments"))},
    }


def _as_arguments(given: Any) -> str | dict[str, Any]:
    """An object, or text that is not JSON: K3's format has a place for each, and no other."""
    if isinstance(given, dict):
        return given
    text = given if isinstance(given, str) else orjson.dumps(given).decode()
    if text.startswith("{") and (len(text) < _SURELY_PARSED_CHARS or _is_plain_json(text)):
        return text
    try:
        value = json.loads(text := text.strip() or "{}")
    except json.JSONDecodeError:
        return str(given)
    except (ValueError, RecursionError):  # the encoder would fail on it too
        return {"arguments": text}
    if isinstance(value, dict):
        return text
    if isinstance(value, str) and value.startswith("{"):  # encoded twice
        return _as_arguments(value.encode(errors="replace").decode())
    return "{}" if value in (None, [], "") else f'{{"arguments": {text}}}'


def _is_plain_json(text: str) -> bool:
    """Surely neither too deep for Python's parser, nor with a number that is too long for it."""
    try:
        load_json_string(text)
    except ValueError:
        return False
    return True


def _stable(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return without_billing_line(content)
    parts = ({**p, "text": without_billing_line(p["text"])} if "text" in p else p for p in content)
    return [part for part in parts if part.get("text") != ""]


def _may_load(url: str, domains: Sequence[str]) -> bool:
    if url.startswith("data:"):
        return True
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    # URL parsers disagree about a host that has either of these characters near it.
    is_plain = parts.scheme in ("http", "https") and not set("@\\") & set(parts.netloc)
    return is_plain and parts.hostname in {domain.lower() for domain in domains}


def _text(holder: dict[str, Any], key: str, at: str) -> str:
    value = holder.get(key)
    if not isinstance(value, str):
        raise invalid(f"{at}.{key}", "must be a string")
    return value
