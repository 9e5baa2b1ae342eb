"""Every API's messages end here, in one checked form.

A client sends its history again with every turn, so refusing a part of it would end the session.
What a model cannot read is refused only in the user's newest message. Anywhere else a notice takes
its place, and it is named in `ignored`.
"""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import orjson

from cluster_api.config.gateway import GatewayConfig
from gateway.errors import invalid

Message = dict[str, Any]
"""Chat Completions' form. `content` is a string, or a list of `text`, `image_url` and `document`
parts. Coming in, a message may say in `at` where its own API had it."""

_BILLING_LINE = "x-anthropic-billing-header"
_ROLES = {"developer": "system", "function": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}
_TEXT_KEYS = {"refusal": "refusal", "tool_reference": "name"} | dict.fromkeys(
    ("text", "input_text", "output_text"), "text"
)
_FILE_FIELDS = ("file_data", "filename")
_NOT_FETCHED = "is not fetched: send a data: URL, or list its host in gateway.image_domains"
_UNREAD_FIELDS = {"audio", "reasoning_details", "thinking_blocks"}


def without_billing_line(text: str) -> str:
    """Claude Code starts its system prompt with a line that differs in every request."""
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text


def notice(what: str) -> dict[str, Any]:
    """The part that tells the model of something that it cannot read."""
    return {"type": "text", "text": f"[Left out: {what}]"}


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

    def read(self, given: Sequence[Any]) -> list[Message]:
        """Raises ApiError. `given` is left unchanged."""
        messages, newest = [], newest_request(given)
        for index, each in enumerate(given):
            at = f"messages[{index}]"
            if not isinstance(each, dict):
                raise invalid(at, "must be an object")
            message = self._read_message(each, each.get("at", at), each is newest)
            # Two messages, since K3's encoder drops the text of one that declares tools.
            is_blank = message["role"] == "system" and not message["content"]
            if not (is_blank and (each.get("tools") or _BILLING_LINE in str(each.get("content")))):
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
        if role != "system" and given.get("tools"):
            raise invalid(f"{at}.tools", f"is not supported on a {role} message")
        if not _UNREAD_FIELDS.isdisjoint(given):
            self._ignored.update(f"messages.{name}" for name in _UNREAD_FIELDS if given.get(name))
        message: Message = {"role": role}
        content = given.get("content") or ""
        if not content and given.get("refusal"):
            content = _text(given, "refusal", at)
        if isinstance(content, list):
            if role == "assistant" and (thoughts := [p for p in content if _is_thought(p)]):
                message["reasoning"] = "".join(part["thinking"] for part in thoughts)
                content = [part for part in content if not _is_thought(part)]
            parts = enumerate(content)
            content = [self._read_part(p, f"{at}.content[{i}]", is_newest) for i, p in parts]
        elif role == "tool" and not isinstance(content, str):
            content = json.dumps(content, ensure_ascii=False)
        elif not isinstance(content, str):
            raise invalid(f"{at}.content", "must be a string or a list of parts")
        message["content"] = _stable(content) if role == "system" else content
        for name in ("name", "tool_call_id"):
            if given.get(name):
                message[name] = _text(given, name, at)
        for name in ("reasoning", "reasoning_content", "tool_calls", "function_call"):
            if not (value := given.get(name)):
                continue
            if role != "assistant":
                raise invalid(f"{at}.{name}", "belongs on an assistant message")
            if name == "function_call":  # before there were tools
                message.setdefault("tool_calls", [_read_call({"function": value}, f"{at}.{name}")])
            elif name == "tool_calls":
                if not isinstance(value, list):
                    raise invalid(f"{at}.tool_calls", "must be a list")
                message[name] = [_read_call(call, f"{at}.tool_calls") for call in value]
            elif isinstance(value, str):
                message["reasoning"] = value
            else:
                self._ignored.add(f"messages.{name}")
        return message

    def _read_part(self, part: Any, at: str, is_newest: bool) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if not isinstance(part, dict):
            raise invalid(at, "must be an object")
        kind = _text(part, "type", at)
        if kind in _TEXT_KEYS:
            return {"type": "text", "text": _text(part, _TEXT_KEYS[kind], at)}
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


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("thinking"), str)


def _read_call(call: Any, at: str) -> dict[str, Any]:
    if isinstance(call, dict) and isinstance(custom := call.get("custom"), dict):
        call = call | {"function": custom | {"arguments": {"input": custom.get("input", "")}}}
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        raise invalid(at, "each must be an object with a `function`")
    name, arguments = _text(function, "name", f"{at}.function"), function.get("arguments")
    return {
        "id": _text(call, "id", at) if call.get("id") else "",
        "type": "function",
        "function": {"name": name, "arguments": _as_arguments(arguments)},
    }


def _as_arguments(given: Any) -> str | dict[str, Any]:
    """An object, or text that is not JSON: K3's format has a place for each, and no other."""
    if isinstance(given, str):
        if given.startswith("{"):
            return given
        try:
            value = json.loads(given.strip() or "{}")
        except (ValueError, RecursionError):
            return given
        if isinstance(value, dict):
            return given.strip() or "{}"
        if isinstance(value, str) and value.startswith("{"):  # encoded twice
            return value.encode(errors="replace").decode()
        return "{}" if value in (None, [], "") else f'{{"arguments": {given.strip()}}}'
    if isinstance(given, dict):
        return given
    return _as_arguments(orjson.dumps(given).decode())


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
