"""Every API's messages end here, in one checked form. What a model cannot read is refused."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from cluster_api.config.gateway import GatewayConfig
from gateway.errors import invalid

Message = dict[str, Any]
"""Chat Completions' form. `content` is a string, or a list of `text` and `image_url` parts."""

_BILLING_LINE = "x-anthropic-billing-header"
_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
_TEXT_KEYS = {"refusal": "refusal", "tool_reference": "name"} | dict.fromkeys(
    ("text", "input_text", "output_text"), "text"
)
_UNREADABLE_FIELDS = ("audio", "function_call")


def without_billing_line(text: str) -> str:
    """Claude Code starts its system prompt with a line that differs in every request."""
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text


def images_of(messages: Sequence[Message]) -> list[dict[str, Any]]:
    lists = (message["content"] for message in messages if type(message["content"]) is list)
    return [part for parts in lists for part in parts if part["type"] == "image_url"]


def read_conversation(given: Sequence[Any], config: GatewayConfig) -> list[Message]:
    """Raises ApiError. `given` is left unchanged."""
    messages = []
    for index, each in enumerate(given):
        at = f"messages[{index}]"
        message = _read_message(each, at)
        if message["role"] != "system":
            messages.append(message)
            continue
        # Two messages, since K3's encoder drops the text of one that declares tools.
        if message["content"]:
            messages.append(message)
        if each.get("tools"):
            messages.append({"role": "system", "content": "", "tools": each["tools"]})
    if not messages:
        raise invalid("messages", "must not be empty")
    images = images_of(messages)
    if len(images) > config.limits.images:
        raise invalid("messages", f"over {config.limits.images} images (gateway.limits.images)")
    for image in images:
        _check_url(image["image_url"]["url"], config.image_domains)
    return messages


def _read_message(given: Any, at: str) -> Message:
    if not isinstance(given, dict):
        raise invalid(at, "must be an object")
    role = _ROLES.get(_text(given, "role", at))
    if role is None:
        raise invalid(f"{at}.role", f"must be one of {', '.join(_ROLES)}")
    for name in _UNREADABLE_FIELDS + (() if role == "system" else ("tools",)):
        if given.get(name):
            raise invalid(f"{at}.{name}", f"is not supported on a {role} message")
    content = given.get("content") or (_text(given, "refusal", at) if given.get("refusal") else "")
    if isinstance(content, list):
        content = [_read_part(part, f"{at}.content[{i}]") for i, part in enumerate(content)]
    elif not isinstance(content, str):
        raise invalid(f"{at}.content", "must be a string or a list of parts")
    message = {"role": role, "content": _stable(content) if role == "system" else content}
    for name in ("name", "tool_call_id"):
        if given.get(name):
            message[name] = _text(given, name, at)
    for name in ("reasoning", "reasoning_content", "tool_calls"):
        if not given.get(name):
            continue
        if role != "assistant":
            raise invalid(f"{at}.{name}", "belongs on an assistant message")
        if name != "tool_calls":
            message["reasoning"] = _text(given, name, at)
        elif isinstance(given[name], list):
            message[name] = [_read_call(call, f"{at}.tool_calls") for call in given[name]]
        else:
            raise invalid(f"{at}.tool_calls", "must be a list")
    return message


def _read_part(part: Any, at: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise invalid(at, "must be an object")
    kind = _text(part, "type", at)
    if kind in _TEXT_KEYS:
        return {"type": "text", "text": _text(part, _TEXT_KEYS[kind], at)}
    if kind not in ("image_url", "input_image"):
        raise invalid(f"{at}.type", f"{kind[:40]!r} is not supported: send text or an image")
    # Built anew, without the `uuid` that vLLM would take in place of the image's own digest.
    image = part.get("image_url")
    url = _text(image, "url", at) if isinstance(image, dict) else _text(part, "image_url", at)
    return {"type": "image_url", "image_url": {"url": url}}


def _read_call(call: Any, at: str) -> dict[str, Any]:
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        raise invalid(at, "each must be an object with a `function`")
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str | dict):
        raise invalid(f"{at}.function.arguments", "must be a JSON object in a string")
    return {
        "id": _text(call, "id", at) if call.get("id") else "",
        "type": "function",
        "function": {"name": _text(function, "name", f"{at}.function"), "arguments": arguments},
    }


def _stable(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return without_billing_line(content)
    parts = ({**p, "text": without_billing_line(p["text"])} if "text" in p else p for p in content)
    return [part for part in parts if part.get("text") != ""]


def _check_url(url: str, domains: Sequence[str]) -> None:
    if url.startswith("data:"):
        return
    parts = urlsplit(url)
    # URL parsers disagree about a host that has either of these characters near it.
    is_plain = parts.scheme in ("http", "https") and not set("@\\") & set(parts.netloc)
    if not (is_plain and parts.hostname in {domain.lower() for domain in domains}):
        problem = "is not fetched: send a data: URL, or list its host in gateway.image_domains"
        raise invalid("image_url", problem)


def _text(holder: dict[str, Any], key: str, at: str) -> str:
    value = holder.get(key)
    if not isinstance(value, str):
        raise invalid(f"{at}.{key}", "must be a string")
    return value
