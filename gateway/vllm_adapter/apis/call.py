"""What the calls on vLLM's handlers have in common."""

from abc import abstractmethod
from typing import Any

from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from gateway.apis import checks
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

    def check_tools(self, tools: list[Any] | None) -> None:
        """Of Chat Completions' form, as vLLM has validated them."""
        self.check_count("tools", len(tools or ()), "tools")
        checks.check_schemas("tools", (tool.function.parameters for tool in tools or ()))
