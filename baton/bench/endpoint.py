"""Timed, streamed completions from an OpenAI-compatible server."""

import re
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import numpy as np
import orjson
from numpy.typing import NDArray

from cluster_api.errors import UserError

_MALFORMED = (ValueError, TypeError, KeyError, AttributeError)


@dataclass
class Reply:
    """Times are on `time.perf_counter`."""

    sent_at: float
    ended_at: float = 0.0
    status: int = 0
    error: str = ""
    """Empty if the answer came whole."""
    headers: dict[str, str] = field(default_factory=dict)
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """When each chunk came, and its number of tokens."""
    token_ids: list[int] = field(default_factory=list)
    """Empty if the server does not give them."""
    num_output_tokens: int = 0
    num_cached_tokens: int | None = None
    num_prompt_tokens: int | None = None

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0][0] - self.sent_at

    def count_in(self, header: str) -> int | None:
        value = self.headers.get(header, "")
        return int(value) if value.isdecimal() else None


class Endpoint:
    """Owns the connections to one server. Use it in an `async with` block, on one event loop.

    A null in `extra_body` leaves that field out.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        timeout_seconds: float = 600,
    ) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.model = model
        self._headers = {"content-type": "application/json", **(headers or {})}
        self._extra_body = extra_body or {}
        self._timeout_seconds = timeout_seconds

    async def __aenter__(self) -> Self:
        self.http = aiohttp.ClientSession(
            headers=self._headers,
            # Below the five seconds after which uvicorn closes an idle connection.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(total=self._timeout_seconds),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()

    @property
    def public_url(self) -> str:
        """Without any password, for reports."""
        return re.sub(r"//[^/]*@", "//", self.url, count=1)

    async def find_model(self) -> int | None:
        """Takes the first model if none was named, and gives its context. Raises UserError."""
        try:
            async with self.http.get(f"{self.url}/v1/models") as response:
                status, data = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise UserError(f"no answer from {self.public_url}: {_describe(error)}") from None
        try:
            models = {each["id"]: each.get("max_model_len") for each in orjson.loads(data)["data"]}
        except _MALFORMED:
            models = {}
        if not (self.model or models):
            hint = "check --api-key" if status in (401, 403) else "name one with --model"
            raise UserError(f"/v1/models answered {status} and listed no model: {hint}")
        self.model = self.model or next(iter(models))
        context = models.get(self.model)
        return context if isinstance(context, int) else None

    async def complete(
        self, prompt: NDArray[np.uint32], num_tokens: int, reply: Reply | None = None
    ) -> Reply:
        """A failure is in the reply, not raised. Give `reply` to keep what came before a cancel."""
        return await self.stream(self.encode(prompt, num_tokens), reply)

    async def chat(self, messages: list[dict[str, str]], num_tokens: int) -> Reply:
        body = self.encode(None, num_tokens, messages=messages)
        return await self.stream(body, path="/v1/chat/completions")

    def encode(self, prompt: NDArray[np.uint32] | None, num_tokens: int, **fields: Any) -> bytes:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": num_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": True,
            "return_token_ids": True,
            **self._extra_body,
            **fields,
        }
        given = {name: value for name, value in body.items() if value is not None}
        return orjson.dumps(given, option=orjson.OPT_SERIALIZE_NUMPY)

    async def stream(
        self, body: bytes, reply: Reply | None = None, path: str = "/v1/completions"
    ) -> Reply:
        reply = reply or Reply(time.perf_counter())
        try:
            async with self.http.post(self.url + path, data=body) as response:
                reply.status = response.status
                reply.headers = {name.lower(): value for name, value in response.headers.items()}
                if response.status == 200:
                    reply.error = await _read_answer(response, reply)
                else:
                    text = await response.text(errors="replace")
                    reply.error = f"HTTP {response.status}: {' '.join(text.split())[:200]}"
        except TimeoutError:
            reply.error = f"no whole answer in {self._timeout_seconds:g} s"
        except aiohttp.ClientError as error:
            reply.error = _describe(error)
        except _MALFORMED as error:
            reply.error = f"not a completion stream ({_describe(error)})"
        reply.ended_at = time.perf_counter()
        return reply


async def _read_answer(response: aiohttp.ClientResponse, reply: Reply) -> str:
    """Fills in `reply`, and says what went wrong."""
    has_finished = False
    async for arrived_at, data in _events(response):
        if data == b"[DONE]":
            continue
        event = orjson.loads(data)
        if event.get("error"):
            return f"error in the stream: {str(event['error'])[:200]}"
        for choice in event.get("choices") or ():
            token_ids = choice.get("token_ids") or []
            if num_tokens := len(token_ids) or int(bool(choice.get("text"))):
                reply.arrivals.append((arrived_at, num_tokens))
                reply.token_ids += token_ids
                reply.num_output_tokens += num_tokens
            if (reason := choice.get("finish_reason")) in ("error", "abort"):
                return f"the answer ended with {reason}"
            has_finished = has_finished or bool(reason)
        if usage := event.get("usage"):
            reply.num_output_tokens = usage.get("completion_tokens") or reply.num_output_tokens
            reply.num_prompt_tokens = usage.get("prompt_tokens")
            details = usage.get("prompt_tokens_details") or {}
            reply.num_cached_tokens = details.get("cached_tokens")
    if not has_finished:
        return "the stream ended before the answer did"
    return "" if reply.arrivals else "the answer was empty"


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    """Each event's data, and when it began to arrive: vLLM echoes the prompt's ids in the first."""
    pending, began_at = b"", 0.0
    async for piece in response.content.iter_any():
        now = time.perf_counter()
        began_at = began_at if pending else now
        *lines, pending = (pending + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield began_at, line[5:].strip()
            began_at = now


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:200].removesuffix(": ")
