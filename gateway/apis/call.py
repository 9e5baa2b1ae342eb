"""What the APIs have in common: one call's contract, and the checks on any body."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import orjson
from jsonschema import Draft7Validator, Draft202012Validator, SchemaError

from gateway.body import Body
from gateway.context import RequestContext
from gateway.errors import ApiError, invalid
from gateway.frontend import Frontend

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
    "session_id",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}
_K3_TEMPLATE_OPTIONS = {"thinking", "enable_thinking", "thinking_effort", "reasoning_effort"}


class Call(ABC):
    """One request. The constructor checks it, perhaps on a thread, and raises if it is bad."""

    def __init__(
        self, body: Body, context: RequestContext, frontend: Frontend, request_id: str
    ) -> None:
        self.context, self.frontend, self.request_id = context, frontend, request_id
        self.handlers = frontend.handlers
        self._check(body)
        self.request = self.read(body)

    @abstractmethod
    def read(self, body: Body) -> Any:
        """vLLM's request. May change `body`."""

    @abstractmethod
    async def run(self) -> Any:
        """vLLM's whole answer, its ErrorResponse, or a generator of events."""

    def dump(self, answer: Any) -> Any:
        return answer.model_dump()

    def frame(self, event: Any) -> str:
        return str(event)

    def heartbeat(self) -> str:
        return ": waiting\n\n"

    def frame_failure(self, error: ApiError) -> str:
        return server_event(error.for_openai()) + "data: [DONE]\n\n"

    def validate(self, model: Any, body: Body) -> Any:
        given = {name for name, value in body.items() if value is not None}
        self.context.ignored |= (given - model.model_fields.keys()) | (given & _WITHOUT_EFFECT)
        return model.model_validate(body)

    def check_count(self, param: str, count: int, limit: str) -> None:
        if count > (most := getattr(self.frontend.config.limits, limit)):
            raise invalid(param, f"{count} is over the limit of {most} (gateway.limits.{limit})")

    def check_tools(self, tools: list[Any] | None) -> None:
        """Of Chat Completions' form, as vLLM has validated them."""
        self.check_count("tools", len(tools or ()), "tools")
        check_schemas("tools", (tool.function.parameters for tool in tools or ()))

    def _check(self, body: Body) -> None:
        for name in _REFUSED.keys() & body.keys():
            if body[name] not in (None, False, []):
                raise invalid(name, f"is not accepted: {_REFUSED[name]}")
        for name, limit in (("messages", "messages"), ("input", "messages"), ("tools", "tools")):
            if isinstance(body.get(name), list):
                self.check_count(name, len(body[name]), limit)
        options = body.get("chat_template_kwargs")
        if self.frontend.is_k3 and isinstance(options, dict):
            for name in options.keys() - _K3_TEMPLATE_OPTIONS:
                self.context.ignored.add(f"chat_template_kwargs.{name}")
                del options[name]


def server_event(data: dict[str, Any], is_named: bool = False) -> str:
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {orjson.dumps(data).decode()}\n\n"


def check_schemas(param: str, schemas: Iterable[Any]) -> None:
    for schema in filter(None, schemas):
        text = orjson.dumps(schema, option=orjson.OPT_SORT_KEYS)
        find = _find_problem if len(text) < 1 << 16 else _find_problem.__wrapped__
        if problem := find(text):
            raise invalid(param, f"invalid JSON schema: {problem}")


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
