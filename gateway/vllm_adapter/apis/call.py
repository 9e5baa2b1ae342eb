"""What the calls on vLLM's handlers have in common."""

from abc import abstractmethod
from collections.abc import Set
from typing import Any

from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from gateway.apis import checks
from gateway.apis.tools import Function, check_names, read_allowed_tools, read_tool_use
from gateway.body import Body
from gateway.context import RequestContext
from gateway.frontend import ApiCall
from gateway.vllm_adapter.errors import from_response
from gateway.vllm_adapter.serving import Serving


class HandlerCall(ApiCall):
    """Owns vLLM's request. The constructor checks the body, and raises if it is bad."""

    def __init__(
        self, body: Body, context: RequestContext, serving: Serving, request_id: str
    ) -> None:
        super().__init__(context)
        self.serving, self.handlers, self.request_id = serving, serving.handlers, request_id
        checks.check_body(body, serving.limits)
        if serving.is_k3:
            checks.drop_k3_template_options(body, context.ignored)
        self._allowed_tools: list[str] | None = None
        self.request = self.read(body)

    @abstractmethod
    def read(self, body: Body) -> Any:
        """vLLM's request. May change `body`."""

    @abstractmethod
    async def handle(self) -> Any:
        """vLLM's whole answer, its ErrorResponse, or a generator of events."""

    async def run(self) -> Any:
        result = await self.handle()
        if isinstance(result, ErrorResponse):
            raise from_response(result)
        return result

    def dump(self, answer: Any) -> Any:
        return answer.model_dump()

    def validate(self, model: Any, body: Body) -> Any:
        self.context.ignored |= checks.ignored_fields(body, model.model_fields.keys())
        return model.model_validate(body)

    def check_count(self, param: str, count: int, limit: str) -> None:
        checks.check_count(param, count, self.serving.limits, limit)

    def take_allowed_tools(self, body: Body) -> Any:
        """Leaves only the mode of an `allowed_tools` choice, which vLLM lacks, and returns it."""
        choice = body.get("tool_choice")
        if not (isinstance(choice, dict) and choice.get("type") == "allowed_tools"):
            return None
        mode, self._allowed_tools = read_allowed_tools(choice.get("allowed_tools", choice))
        body["tool_choice"] = mode
        return {**choice, "mode": mode}

    def read_tools(
        self, request: Any, functions: list[Function] | None = None, found: Set[str] = frozenset()
    ) -> None:
        """`functions` are by default a Chat request's. The history has loaded those in `found`."""
        if functions is None:
            functions = [vars(tool.function) for tool in request.tools or ()]
        self.check_count("tools", len(functions), "tools")
        check_names(function["name"] for function in functions if function["name"] not in found)
        choice, only = getattr(request, "tool_choice", None), self._allowed_tools
        if not isinstance(choice, str | None):
            named: Any = getattr(choice, "function", choice)
            choice, only = "required", [named.name]
        is_parallel = getattr(request, "parallel_tool_calls", None) is not False
        self.context.tool_use = read_tool_use(functions, choice, only, is_parallel)
        if self._allowed_tools is not None and not self.serving.is_k3:
            # Without our grammar, the only way to forbid a tool is not to show it.
            names = (getattr(getattr(t, "function", t), "name", None) for t in request.tools)
            pairs = zip(request.tools, names, strict=True)
            request.tools = [tool for tool, name in pairs if name in self._allowed_tools]

    def read_format(self, param: str, schema: Any) -> None:
        checks.check_schemas(param, [schema])
        self.context.format_param = param
