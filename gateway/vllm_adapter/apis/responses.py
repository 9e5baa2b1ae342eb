"""`/v1/responses`, without stored state, and `/v1/responses/input_tokens`."""

from typing import Any

from openai.types.responses import ResponseToolSearchOutputItem
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers.params import TokenizeParams
from vllm.tool_parsers.utils import iter_response_function_tool_dicts

from gateway.apis.response_objects import conform_item, conform_part, conform_response
from gateway.apis.responses import prepare_responses
from gateway.body import Body
from gateway.errors import ApiError
from gateway.frontend import server_event
from gateway.vllm_adapter.apis.call import HandlerCall


class ResponsesCall(HandlerCall):
    model: Any = ResponsesRequest
    _num_events = 0
    _opening: Any = None

    def read(self, body: Body) -> Any:
        self._choice = self.take_allowed_tools(body)
        messages = prepare_responses(body, self.context.ignored)
        body.setdefault("request_id", f"resp_{self.request_id}")
        # The messages skip vLLM's union of forty types: `ConversationReader` checks them.
        request = self.validate(self.model, body)
        searches = []
        if messages is not None:
            searches = [i for i in request.input if isinstance(i, ResponseToolSearchOutputItem)]
            request.input = messages
        found = iter_response_function_tool_dicts([t for each in searches for t in each.tools])
        functions = iter_response_function_tool_dicts(request.tools)
        self.read_tools(request, functions, {function["name"] for function in found})
        if wanted := request.text and request.text.format:
            schema = getattr(wanted, "schema_", None)
            self.read_format("text.format", schema)
            self.context.response_format = {"type": wanted.type, "json_schema": {"schema": schema}}
        if request.reasoning and request.reasoning.summary:
            self.context.ignored.add("reasoning.summary")
        return request

    async def handle(self) -> Any:
        return await self.handlers.openai_serving_responses.create_responses(self.request)

    def dump(self, answer: Any) -> Any:
        return conform_response(answer.model_dump(mode="json", by_alias=True), self._choice)

    def frame(self, event: Any) -> str:
        if event.type == "response.in_progress":
            self._opening = event
        event.sequence_number = self._next_number()
        if event.type.endswith(".delta"):
            return f"event: {event.type}\ndata: {event.model_dump_json(by_alias=True)}\n\n"
        data = event.model_dump(mode="json", by_alias=True)
        if "response" in data:
            conform_response(data["response"], self._choice)
        for name, conform in (("item", conform_item), ("part", conform_part)):
            if name in data:
                data[name] = conform(data[name])
        if event.type == "response.output_item.done" and event.item.type == "custom_tool_call":
            # vLLM gives such a call no status, and its input does not show where it was cut.
            is_cut = self.context.cut_call_id == event.item.call_id
            data["item"]["status"] = "incomplete" if is_cut else "completed"
        return server_event(data, is_named=True)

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


class _UnboundedRequest(ResponsesRequest):
    def build_tok_params(self, model_config: Any) -> Any:
        """A prompt that is over the context is counted, not refused."""
        return TokenizeParams(max_total_tokens=None, max_output_tokens=0)


class InputTokensCall(ResponsesCall):
    model = _UnboundedRequest

    async def handle(self) -> Any:
        if error := await self.handlers.openai_serving_responses._check_model(self.request):
            return error
        result = await self.handlers.online_renderer.render_responses(self.request)
        if isinstance(result, ErrorResponse):
            return result
        return len(result.engine_input["prompt_token_ids"])

    def dump(self, answer: Any) -> Any:
        return {"object": "response.input_tokens", "input_tokens": answer}
