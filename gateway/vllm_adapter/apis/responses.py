"""`/v1/responses`, without stored state."""

from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from gateway.apis.checks import check_schemas
from gateway.apis.responses import prepare_responses
from gateway.body import Body
from gateway.errors import ApiError
from gateway.frontend import server_event
from gateway.vllm_adapter.apis.call import HandlerCall

_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_call", "tool_search_output")


class ResponsesCall(HandlerCall):
    _num_events = 0
    _opening: Any = None

    def read(self, body: Body) -> Any:
        prepare_responses(body, self.context.ignored)
        body.setdefault("request_id", f"resp_{self.request_id}")
        items = body.get("input")
        if isinstance(items, list):
            # The rest skip vLLM's union of forty types: `read_conversation` checks what they hold.
            body["input"] = [item for item in items if item.get("type") in _ITEMS_WITH_TOOLS]
        request = self.validate(ResponsesRequest, body)
        if isinstance(items, list):
            kept = [item for item in items if item.get("type") != "additional_tools"]
            request.input = ResponsesRequest.input_item_parsing({"input": kept})["input"]
        self.check_count("tools", len(request.tools), "tools")
        check_schemas("tools", (getattr(tool, "parameters", None) for tool in request.tools))
        if wanted := request.text and request.text.format:
            schema = getattr(wanted, "schema_", None)
            check_schemas("text.format", [schema])
            self.context.response_format = {"type": wanted.type, "json_schema": {"schema": schema}}
        if request.reasoning and request.reasoning.summary:
            self.context.ignored.add("reasoning.summary")
        return request

    async def handle(self) -> Any:
        return await self.handlers.openai_serving_responses.create_responses(self.request)

    def dump(self, answer: Any) -> Any:
        return answer.model_dump(mode="json", by_alias=True)

    def frame(self, event: Any) -> str:
        if event.type == "response.in_progress":
            self._opening = event
        event.sequence_number = self._next_number()
        return f"event: {event.type}\ndata: {event.model_dump_json(by_alias=True)}\n\n"

    def heartbeat(self) -> str:
        """An event, since Codex's idle timer does not count comments."""
        return self.frame(self._opening) if self._opening else ""

    def frame_failure(self, error: ApiError) -> str:
        codes = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
        problem = {"code": codes.get(error.status, "server_error"), "message": error.message}
        response = {**self.dump(self._opening.response), "status": "failed", "error": problem}
        event = {"type": "response.failed", "sequence_number": self._next_number()}
        return server_event({**event, "response": response}, is_named=True)

    def _next_number(self) -> int:
        self._num_events += 1
        return self._num_events - 1
