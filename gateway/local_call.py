"""A streamed POST to this process's own HTTP application, with no socket between."""

import asyncio
from collections.abc import AsyncGenerator, Mapping

from starlette.types import ASGIApp, Message


async def post_locally(
    app: ASGIApp, path: str, headers: Mapping[str, str], body: bytes
) -> AsyncGenerator[Message, None]:
    """The response's ASGI messages, at the reader's pace. Closing it is a client's hang-up."""
    sent: asyncio.Queue[Message | None] = asyncio.Queue()
    unread: list[Message] = [{"type": "http.request", "body": body}]
    has_left, may_send = asyncio.Event(), asyncio.Event()

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await has_left.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        if not has_left.is_set():
            may_send.clear()
            sent.put_nowait(message)
            await may_send.wait()

    fields = {**headers, "content-type": "application/json", "content-length": str(len(body))}
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": [(name.encode(), value.encode()) for name, value in fields.items()],
    }
    serving = asyncio.ensure_future(app(scope, receive, send))
    serving.add_done_callback(lambda _: sent.put_nowait(None))
    try:
        while message := await sent.get():
            yield message
            may_send.set()
    finally:
        has_left.set()
        may_send.set()
        await asyncio.shield(serving)
