"""The checks that every API makes on a body."""

from collections.abc import Iterable, Set
from functools import lru_cache
from typing import Any

import orjson
from jsonschema import Draft7Validator, Draft202012Validator, SchemaError

from cluster_api.config.gateway import Limits
from gateway.body import Body
from gateway.errors import invalid

_CLUSTER_OWNED = "the cluster arranges its own transfers"
_REFUSED = {
    "kv_transfer_params": _CLUSTER_OWNED,
    "ec_transfer_params": _CLUSTER_OWNED,
    "vllm_xargs": "engine extensions are not passed on",
    "prompt_embeds": "send text or token ids",
    "use_beam_search": "use `n`",
    "functions": "use `tools`",
    "function_call": "use `tool_choice`",
    "documents": "put them in a message",
    "audio": "the model writes only text",
    **dict.fromkeys(("mcp_servers", "web_search_options"), "the server runs no tools"),
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        "use `structured_outputs`",
    ),
}
# vLLM's request types know these, and do nothing with them.
_WITHOUT_EFFECT = {
    "user",
    "service_tier",
    "safety_identifier",
    "prompt_cache_options",
    "prompt_cache_retention",
}
_K3_TEMPLATE_OPTIONS = {"thinking", "enable_thinking", "thinking_effort", "reasoning_effort"}


def check_body(body: Body, limits: Limits) -> None:
    """Refuses the fields that no API takes, and lists that are too long to read further."""
    for name in _REFUSED.keys() & body.keys():
        if body[name] not in (None, False, []):
            raise invalid(name, f"is not accepted: {_REFUSED[name]}")
    for name, limit in (("messages", "messages"), ("input", "messages"), ("tools", "tools")):
        if isinstance(body.get(name), list):
            check_count(name, len(body[name]), limits, limit)


def check_count(param: str, count: int, limits: Limits, limit: str) -> None:
    if count > (most := getattr(limits, limit)):
        raise invalid(param, f"{count} is over the limit of {most} (gateway.limits.{limit})")


def ignored_fields(body: Body, known: Set[str]) -> set[str]:
    given = {name for name, value in body.items() if value is not None}
    return (given - known) | (given & _WITHOUT_EFFECT)


def drop_k3_template_options(body: Body, ignored: set[str]) -> None:
    """Removes the `chat_template_kwargs` that a client may not set, and names them in `ignored`."""
    if isinstance(options := body.get("chat_template_kwargs"), dict):
        for name in options.keys() - _K3_TEMPLATE_OPTIONS:
            ignored.add(f"chat_template_kwargs.{name}")
            del options[name]


def is_partial(messages: list[Any], param: str, ignored: set[str]) -> bool:
    """Whether the last message asks to be continued, with Moonshot's `partial`."""
    if any(isinstance(each, dict) and each.get("partial") for each in messages[:-1]):
        ignored.add(f"{param}.partial")
    if not (messages and isinstance(last := messages[-1], dict) and last.get("partial")):
        return False
    if last["partial"] is not True or last.get("role") != "assistant":
        problem = "must be true, and on an assistant message"
        raise invalid(f"{param}[{len(messages) - 1}].partial", problem)
    return True


def check_schemas(param: str, schemas: Iterable[Any], tool: str | None = None) -> None:
    for schema in filter(None, schemas):
        text = orjson.dumps(schema, option=orjson.OPT_SORT_KEYS)
        find = _find_problem if len(text) < 1 << 16 else _find_problem.__wrapped__
        if problem := find(text):
            whose = f" of the tool {tool!r}" if tool else ""
            raise invalid(param, f"invalid JSON schema{whose}: {problem}")


@lru_cache(maxsize=1024)
def _find_problem(text: bytes) -> str | None:
    schema, problem = orjson.loads(text), None
    for draft in (Draft7Validator, Draft202012Validator):  # generators of both are in wide use
        try:
            # Without formats: Python's regular expressions are not those of JSON Schema.
            draft.check_schema(schema, format_checker=None)
            return None
        except SchemaError as error:
            problem = f"{error.message[:200]} at {error.json_path}"
    return problem
