import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import uvicorn
import uvloop
from uvicorn.server import ServerState

from gateway.connections import Connections
from tests.support.certificates import write_certificate

GET = b"GET / HTTP/1.1\r\nhost: here\r\n\r\n"
UPLOAD = b"POST / HTTP/1.1\r\nhost: here\r\ncontent-length: 9\r\n\r\n"


@asynccontextmanager
async def serving(limit=8, header_seconds=60, tls=None):
    """Yields a way to connect and send, and the event that lets requests be answered."""
    may_answer, writers = asyncio.Event(), []

    async def app(scope, receive, send):
        await may_answer.wait()
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def connect(data=b"", **options):
        reader, writer = await asyncio.open_connection(*address, **options)
        writers.append(writer)
        writer.write(data)
        await asyncio.sleep(0.02)
        return reader, writer

    listener = socket.create_server(("127.0.0.1", 0))
    address, config = listener.getsockname(), uvicorn.Config(app, log_config=None, ws="none")
    connections = Connections(limit, header_seconds, tls)
    options = {"config": config, "server_state": ServerState(), "app_state": {}}
    accepting = asyncio.create_task(connections.accept(listener, **options))
    try:
        async with asyncio.timeout(20):
            yield connect, may_answer
    finally:
        accepting.cancel()
        connections.drop_all()
        for writer in writers:
            writer.close()


async def next_word(reader):
    """The status of the next response, or None once the server has hung up."""
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


def test_at_the_limit_the_idle_go_first_then_uploads_and_never_an_answer():
    async def check():
        async with serving(limit=3) as (connect, may_answer):
            (answered, _), (upload, _), (idle, _) = [await connect(x) for x in (GET, UPLOAD, b"")]
            second, _ = await connect(GET)
            assert await next_word(idle) is None and not upload.at_eof()
            third, _ = await connect(GET)
            assert await next_word(upload) is None
            assert await next_word((await connect(GET))[0]) is None
            may_answer.set()
            assert [await next_word(each) for each in (answered, second, third)] == [204] * 3

    uvloop.run(check())


def test_headers_have_a_deadline_on_a_used_connection_too_and_answers_have_none():
    async def check():
        async with serving(header_seconds=0.3) as (connect, may_answer):
            reader, writer = await connect(GET)
            assert await next_word((await connect(GET[:9]))[0]) is None
            may_answer.set()
            assert await next_word(reader) == 204
            await asyncio.sleep(0.4)
            writer.write(GET + GET[:9])
            assert await next_word(reader) == 204
            assert await next_word(reader) is None

    uvloop.run(check())


def test_an_endless_header_is_dropped():
    async def check():
        async with serving() as (connect, _):
            assert await next_word((await connect(GET[:-2] + b"a: " + b"b" * 99_999))[0]) is None

    uvloop.run(check())


@pytest.mark.parametrize("limits", [{"header_seconds": 1}, {"limit": 1}])
def test_a_tls_handshake_that_never_starts_is_dropped(tmp_path, limits):
    files = write_certificate(tmp_path)
    ours = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ours.load_cert_chain(files["cert_file"], files["key_file"])
    theirs = ssl.create_default_context(cafile=files["cert_file"])
    theirs.check_hostname = False

    async def check():
        async with serving(tls=ours, **limits) as (connect, may_answer):
            may_answer.set()
            silent, _ = await connect()
            assert await next_word((await connect(GET, ssl=theirs))[0]) == 204
            assert await next_word(silent) is None

    uvloop.run(check())
