"""Answering one checked request: its head, its events, heartbeats, and its end.

The head waits for the first token, so that a refusal gets its true status and the placement is
known. If a heartbeat falls due before that, the head goes first, and a failure becomes an event.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import quote

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cluster_api.config.gateway import GatewayConfig
from gateway.context import CURRENT
from gateway.errors import ApiError
from gateway.frontend import ApiCall, Frontend

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_MAX_IGNORED_NAMES = 24
_PLAIN = " !#$&'()*+,/:;<=>?@[]"


class _Stalled(Exception):
    """The client has stopped reading."""


class Exchange(Response):
    """Owns one client's connection, and the task that answers it. It runs on the event loop.

    The head is sent once. However it ends, whatever the request has running is cancelled.
    """

    def __init__(self, call: ApiCall, frontend: Frontend, config: GatewayConfig) -> None:
        super().__init__()
        self._call, self._context, self._frontend = call, call.context, frontend
        self._config = config
        self._held: list[str] | None = None
        """A stream's events that have not been sent; None unless there is a stream."""
        self._has_head, self._is_sending, self._sent_at = False, False, time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        CURRENT.set(self._context)
        self._send, interval = send, self._config.heartbeat_seconds
        answer = asyncio.create_task(self._answer(scope, receive))
        leaving = asyncio.create_task(_await_disconnect(receive))
        try:
            with suppress(_Stalled):
                while not (answer.done() or leaving.done()):
                    wait = self._sent_at + interval - time.monotonic()
                    if wait <= 0 and self._held is not None and not self._is_sending:
                        await self._write(self._call.heartbeat())
                    else:
                        timeout, first = wait if wait > 0 else interval, asyncio.FIRST_COMPLETED
                        await asyncio.wait((answer, leaving), timeout=timeout, return_when=first)
                if answer.done():
                    answer.result()
        finally:
            answer.cancel()
            leaving.cancel()
            await self._frontend.abort(self._context)
        if not self._has_head:  # the client left; this is only for the metrics
            await Response(status_code=499)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        try:
            result = await self._call.run()
            if isinstance(result, AsyncGenerator):
                await self._stream(result)
                return
            body = orjson.dumps(self._call.dump(result), option=orjson.OPT_NON_STR_KEYS)
            response = Response(body, media_type="application/json")
        except _Stalled:
            raise
        except Exception as error:
            failure = self._context.failure or self._frontend.explain(error)
            # Its frames hold the body, in a cycle with this one, and collections are rare.
            failure.__traceback__ = failure.__context__ = failure.__cause__ = None
            if self._has_head:
                await self._write(self._call.frame_failure(failure), is_last=True)
                return
            response = failure.response(scope["path"])
        self._held, self._has_head = None, True
        response.headers.update(self._baton_headers())
        await response(scope, receive, self._send)

    async def _stream(self, events: AsyncGenerator[Any, None]) -> None:
        held = self._held = []
        async with aclosing(events):
            async for event in events:
                self._raise_any_failure()
                held.append(self._call.frame(event))
                if self._context.has_answered:
                    await self._write()
        self._raise_any_failure()
        await self._write(is_last=True)

    def _raise_any_failure(self) -> None:
        failure: ApiError | None = self._context.failure
        if failure is not None:
            raise failure

    async def _write(self, text: str = "", is_last: bool = False) -> None:
        """While this waits for a slow reader, its tokens merge into one event in vLLM's queue."""
        assert self._held is not None
        body = "".join((*self._held, text)).encode()
        self._held.clear()
        if is_last:
            self._held = None
        self._is_sending = True
        try:
            async with asyncio.timeout(self._config.stall_seconds):
                if not self._has_head:
                    self._has_head = True
                    pairs = (_STREAM_HEADERS | self._baton_headers()).items()
                    head = {"status": 200, "headers": [(k.encode(), v.encode()) for k, v in pairs]}
                    await self._send({"type": "http.response.start", **head})
                await self._send(
                    {"type": "http.response.body", "body": body, "more_body": not is_last}
                )
        except TimeoutError:
            raise _Stalled from None
        self._is_sending, self._sent_at = False, time.monotonic()

    def _baton_headers(self) -> dict[str, str]:
        context, headers = self._context, {}
        if names := sorted(context.ignored)[:_MAX_IGNORED_NAMES]:
            headers["x-baton-ignored"] = ", ".join(quote(name)[:64] for name in names)
        if placement := context.placement:
            headers["x-baton-prefill"] = quote(placement.prefill_worker)
            headers["x-baton-decode"] = quote(placement.decode_worker)
            headers["x-baton-weights"] = quote(placement.weights)
            headers["x-baton-reason"] = quote(placement.reason.strip(), safe=_PLAIN)
            headers["x-baton-predicted-cached-tokens"] = str(placement.num_predicted_cached_tokens)
        if reuse := context.reuse:
            headers["x-baton-moved-bytes"] = str(reuse.moved_bytes)
            headers["x-baton-miss-reason"] = reuse.miss_reason
        return headers


async def _await_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
