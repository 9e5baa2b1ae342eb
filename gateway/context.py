"""What the layers of the gateway share about one request, past vLLM's handlers."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from cluster_api.access import Caller
from cluster_api.proto.generation_pb2 import ROUTE_AUTO, Placement, Reuse, Route, Timing
from cluster_api.usage import RequestUsage
from gateway.apis.tools import ToolUse
from gateway.errors import ApiError
from gateway.k3.grammar.answer import Constraint


@dataclass(frozen=True)
class ChatPrompt:
    """What the K3 encoder knows of a prompt, and its tokens do not say."""

    num_system_tokens: int
    """Of the tools and the leading system messages."""
    num_tail_tokens: int
    """After the history: this turn's notices and the assistant's opener."""
    is_thinking: bool
    """Whether the answer starts as reasoning."""
    is_continued: bool = False
    """Whether the prompt ends inside the answer's text, after some of it."""


@dataclass
class RequestContext:
    """Written by the thread that checks the body, and after that only by the event loop."""

    caller: Caller = field(default_factory=Caller)
    route: "Route.ValueType" = ROUTE_AUTO
    usage: RequestUsage = field(default_factory=RequestUsage)
    session_id: str = ""
    ignored: set[str] = field(default_factory=set)
    """What the client sent that has no effect. It is told in a header."""
    num_body_bytes: int = 0
    num_choices: int = 1
    """Of a chat. Each carries its own copy of the images."""
    num_inline_tools: int = 0
    """The last of the request's tools, which only its system messages declare."""
    response_format: dict[str, Any] | None = None
    """For the prompt, where vLLM's request would give it to the grammar alone."""
    chat_prompt: ChatPrompt | None = None
    tool_use: ToolUse = field(default_factory=ToolUse)
    format_param: str = "structured_outputs"
    """The field that asks for a format, in this request's API."""
    unheld: list[Constraint] = field(default_factory=list)
    """The schemas that the grammar holds only in part, so that finished values are checked."""
    num_rendered_tokens: int = 0
    """The prompt's length, from before the cluster has answered."""

    engine_ids: list[str] = field(default_factory=list)
    detokenizers: list[Any] = field(default_factory=list)
    """Of a K3 chat, one for each choice."""
    placement: Placement | None = None
    reuse: Reuse | None = None
    timing: Timing | None = None
    submitted_at: float | None = None
    """When its tokens went to a router. Times are those of `time.monotonic`."""
    first_token_at: float | None = None
    num_moves: int = 0
    """How often it was placed again, after losing a worker or a router."""
    echoed_ids: Sequence[int] | None = None
    """A prompt's ids, while the event that repeats them is on its way to be framed."""
    cut_call_id: str | None = None
    """Of the call that a streamed answer ended in, unfinished."""
    has_answered: bool = False
    failure: ApiError | None = None
    """Why generation failed, which vLLM's handlers would flatten to a 500."""

    def drop_body(self) -> None:
        """After the answer. An idle connection and its timers keep the rest for much longer."""
        self.tool_use, self.response_format, self.echoed_ids = ToolUse(), None, None
        self.ignored, self.unheld, self.detokenizers = set(), [], []


CURRENT: ContextVar[RequestContext] = ContextVar("baton_request")
