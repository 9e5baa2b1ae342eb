"""A real gateway over a router that answers from a script, and so needs no engine."""

import asyncio
import threading
from contextlib import contextmanager

import httpx

from cluster_api.channels import open_server
from cluster_api.config import Config
from cluster_api.keys import unpack_tokens
from cluster_api.outbox import Outbox
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto import router_pb2, router_pb2_grpc
from cluster_api.proto.roster_pb2 import ComponentStatus
from cluster_api.tokens import is_bare, pack_outputs
from gateway.k3.markup import token_table
from k3_cpu.checkpoints.vocabulary import (
    CLOSE,
    CONTROL_TOKENS,
    END_OF_MESSAGE,
    OPEN,
    SEP,
    control_id,
    tokenizer_json,
)
from tests.support.cluster import HOST, START_SECONDS, component, free_port, wait_for

TABLE = token_table(
    [*tokenizer_json()["model"]["vocab"], *CONTROL_TOKENS], dict(enumerate(CONTROL_TOKENS, 256))
)
_MARKS = {"⟨": OPEN, "⟦": CLOSE, "⟩": SEP, "∎": END_OF_MESSAGE}


def tokens_of(text):
    """`⟨tag⟩` opens an element, `⟦tag⟩` closes it, and `∎` ends the message."""
    return [i for c in text for i in ([control_id(_MARKS[c])] if c in _MARKS else c.encode())]


def text_of(request):
    marks = {control_id(token): mark.encode() for mark, token in _MARKS.items()}
    ids = unpack_tokens(request.packed_token_ids).tolist()
    return b"".join(marks.get(i) or (bytes([i]) if i < 256 else b"~") for i in ids).decode()


def says(text, step=None, delay=0.0, pause=0.0, error=None):
    """A script: after `delay`, the tokens of `text`, `step` at a time, then `error` if any."""

    async def script(request):
        tokens = tokens_of(text)[: request.sampling.max_tokens]
        size = step or len(tokens) or 1
        await asyncio.sleep(delay)
        for start in range(0, len(tokens), size):
            output = pb.Output(token_ids=tokens[start : start + size])
            if start == 0:
                output.reuse.num_cached_tokens = 1
            if start + size >= len(tokens) and not error:
                has_ended = tokens[-1] == control_id(END_OF_MESSAGE)
                output.finish = pb.FINISH_STOP if has_ended else pb.FINISH_LENGTH
            yield output
            await asyncio.sleep(pause)
        if error:
            yield pb.Output(finish=pb.FINISH_ERROR, error=error)

    return script


class ScriptedRouter(router_pb2_grpc.RouterServicer):
    """Serves on a thread. Each request gets the `script` of the moment when it arrives."""

    def __init__(self, config=None):
        self.port, self.script = free_port(), says("hello∎")
        self.requests, self.cancelled, self.num_links = [], [], 0
        self._config = config or Config()

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(started)])
        self._thread.start()
        assert started.wait(30)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _serve(self, started):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = open_server(self._config, self.port)
        router_pb2_grpc.add_RouterServicer_to_server(self, server)
        await server.start()
        started.set()
        await self._stopping.wait()
        await server.stop(None)

    async def GetCluster(self, request, context):
        return router_pb2.Cluster(workers=[{"id": "d", "role": "decode", "state": "ready"}])

    async def Greet(self, request, context):
        address = f"{HOST}:{self.port}"
        url = f"http://{address}/metrics"
        return ComponentStatus(role="router", address=address, state="ready", metrics_url=url)

    async def Relay(self, request_iterator, context):
        outbox, tasks = Outbox(), {}

        async def answer(request, script):
            placement = pb.Placement(prefill_worker="p", decode_worker="d")
            outbox.put(pb.Output(request_id=request.request_id, placement=placement))
            has_tokens = False
            async for output in script(request):
                output.request_id = request.request_id
                is_token = has_tokens and is_bare(output)
                outbox.put((output.request_id, *output.token_ids) if is_token else output)
                has_tokens |= bool(output.token_ids)

        async def read():
            async for batch in request_iterator:
                for request in batch.requests:
                    self.requests.append(request)
                    tasks[request.request_id] = asyncio.create_task(answer(request, self.script))
                for request_id in batch.cancels:
                    self.cancelled.append(request_id)
                    tasks.pop(request_id).cancel()

        reader = asyncio.create_task(read())
        try:
            yield router_pb2.RelayOutputs()
            self.num_links += 1
            async for outputs in outbox.batches():
                yield pack_outputs(outputs)
        finally:
            for task in (reader, *tasks.values()):
                task.cancel()


@contextmanager
def gateway_over(router, folder, *arguments, **client_options):
    """Yields a client, with the gateway's process as its `child`."""
    port = free_port()
    own = "gateway", f"--port={port}", f"--router={HOST}:{router.port}"
    url = f"http://{HOST}:{port}"
    with (
        component(folder, "gateway", *own, *arguments) as child,
        httpx.Client(base_url=url, timeout=120, trust_env=False, **client_options) as client,
    ):

        def is_ready():
            assert not child.has_exited, child.log.read_text()
            try:
                return client.get("/ready").is_success and router.num_links
            except httpx.TransportError:
                return False

        wait_for(is_ready, START_SECONDS, "the gateway")
        client.child = child
        yield client
