"""Moonshot's `thinking` field, in each API. Its `effort` wins over the API's own."""

from dataclasses import dataclass
from typing import Any

from gateway.body import Body
from gateway.errors import invalid


@dataclass(frozen=True)
class _Thinking:
    is_enabled: bool
    effort: Any
    budget_tokens: Any


def read_chat_thinking(body: Body, ignored: set[str]) -> None:
    if (given := body.pop("thinking", None)) is not None:
        thinking = _read(given, body.get("reasoning_effort"), "reasoning_effort", ignored)
        body["reasoning_effort"] = thinking.effort
        _set_vllm_fields(thinking, body)


def read_responses_thinking(body: Body, ignored: set[str]) -> None:
    if (given := body.pop("thinking", None)) is not None:
        own = _object(body, "reasoning")
        thinking = _read(given, own.get("effort"), "reasoning.effort", ignored)
        body["reasoning"] = own | {"effort": thinking.effort}
        _set_vllm_fields(thinking, body)


def read_messages_thinking(body: Body, ignored: set[str]) -> None:
    """This API has a field of that name, with more types, and `enabled` only with a budget."""
    if not isinstance(given := body.get("thinking"), dict):
        return
    if given.get("type") == "adaptive":
        given = given | {"type": "enabled"}
    elif given.get("type") not in (None, "enabled", "disabled"):
        return
    given.pop("display", None)  # reasoning is always sent, or it could not come back
    own = _object(body, "output_config")
    thinking = _read(given, own.get("effort"), "output_config.effort", ignored)
    body["output_config"] = own | {"effort": thinking.effort}
    if thinking.budget_tokens is not None:
        body["thinking"] = {"type": "enabled", "budget_tokens": thinking.budget_tokens}
    else:
        body["thinking"] = {"type": "adaptive" if thinking.is_enabled else "disabled"}


def _read(thinking: Any, own_effort: Any, own_name: str, ignored: set[str]) -> _Thinking:
    kind = (thinking.get("type") or "enabled") if isinstance(thinking, dict) else None
    if kind not in ("enabled", "disabled"):
        raise invalid("thinking", 'must be an object whose `type` is "enabled" or "disabled"')
    given = {name: value for name, value in thinking.items() if value is not None}
    if given.get("keep") == "all":  # K3 keeps all reasoning that is sent back
        del given["keep"]
    is_enabled = kind == "enabled" and (own_effort != "none" or bool({"type", "effort"} & {*given}))
    effort, budget_tokens = own_effort, None
    if is_enabled:
        effort = given.pop("effort", None if own_effort == "none" else own_effort)
        budget_tokens = given.pop("budget_tokens", None)
    if own_effort not in (None, effort):
        ignored.add(own_name)
    ignored.update(f"thinking.{name}" for name in given.keys() - {"type"})
    return _Thinking(is_enabled, effort, budget_tokens)


def _set_vllm_fields(thinking: _Thinking, body: Body) -> None:
    options = _object(body, "chat_template_kwargs")
    body["chat_template_kwargs"] = {"enable_thinking": thinking.is_enabled, **options}
    if thinking.budget_tokens is not None:
        body.setdefault("thinking_token_budget", thinking.budget_tokens)


def _object(body: Body, name: str) -> dict[str, Any]:
    if not isinstance(value := body.get(name) or {}, dict):
        raise invalid(name, "must be an object")
    return value
