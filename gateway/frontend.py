"""What the HTTP layer needs of whatever turns requests into tokens, and tokens into answers."""

from abc import ABC, abstractmethod
from enum import StrEnum
from typing import Any, Protocol

import orjson

from gateway.body import Body
from gateway.context import RequestContext
from gateway.errors import ApiError


class ApiPath(StrEnum):
    """The routes that take a JSON body for the model."""

    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    RESPONSES = "/v1/responses"
    INPUT_TOKENS = "/v1/responses/input_tokens"
    MESSAGES = "/v1/messages"
    COUNT_TOKENS = "/v1/messages/count_tokens"
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"


class ApiCall(ABC):
    """One checked request, and how its API writes an answer, a heartbeat and a failure.

    It may be constructed on a worker thread. After that only the event loop calls it, through
    one `Exchange`, and `run` at most once.
    """

    def __init__(self, context: RequestContext) -> None:
        self.context = context

    @abstractmethod
    async def run(self) -> Any:
        """A whole answer for `dump`, or an async generator of events for `frame`."""

    @abstractmethod
    def dump(self, answer: Any) -> Any:
        """The answer as JSON values."""

    def frame(self, event: Any) -> str:
        return str(event)

    def heartbeat(self) -> str:
        return ": waiting\n\n"

    def frame_failure(self, error: ApiError) -> str:
        return server_event(error.for_openai()) + "data: [DONE]\n\n"


class Frontend(Protocol):
    """One for each process. `read_call` and `metrics` may run on any thread."""

    @property
    def is_healthy(self) -> bool: ...

    def read_call(
        self, path: ApiPath, body: Body, context: RequestContext, request_id: str
    ) -> ApiCall:
        """Raises ApiError if the request is bad. May change `body`."""

    async def abort(self, context: RequestContext) -> None:
        """Cancels whatever the request still has running."""

    def explain(self, error: Exception) -> ApiError:
        """What the client is told of an exception from `ApiCall.run` or from its events."""

    async def list_models(self) -> Any:
        """The body of `/v1/models`."""

    def metrics(self) -> bytes:
        """In Prometheus's text format, over all of the gateway's processes."""


def server_event(data: dict[str, Any], is_named: bool = False) -> str:
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {orjson.dumps(data).decode()}\n\n"
