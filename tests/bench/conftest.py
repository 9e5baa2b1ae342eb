"""A stand-in for an OpenAI-compatible server, with a perfect cache and scripted faults."""

import asyncio
import json
import random
import threading
from itertools import takewhile

import pytest
from aiohttp import web


def count_shared(one, other):
    return sum(takewhile(bool, (a == b for a, b in zip(one, other, strict=False))))


class StandInEndpoint:
    def __init__(self):
        self.requests, self.answers, self.headers, self.fed = [], [], [], []
        self.faults = []
        """For the next requests: None, a response, or the bytes of a stream."""
        self.gives_ids, self.gives_reuse, self.context, self.delay_seconds = True, True, 4096, 0
        self.num_open = self.most_open = 0

    async def models(self, _):
        return web.json_response({"data": [{"id": "stand-in", "max_model_len": self.context}]})

    async def complete(self, request):
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        if self.faults and (fault := self.faults.pop(0)) is not None:
            return web.Response(body=fault) if isinstance(fault, bytes) else fault
        self.num_open += 1
        self.most_open = max(self.most_open, self.num_open)
        prompt = body["prompt"]
        cached = max((count_shared(prompt[:-1], fed) for fed in self.fed), default=0)
        answer = random.Random(len(self.answers)).choices(range(200, 300), k=body["max_tokens"])
        self.answers.append(answer)
        self.fed.append(prompt + answer[:-1])
        await asyncio.sleep(self.delay_seconds)
        self.num_open -= 1
        usage, headers = {"completion_tokens": len(answer)}, {}
        if self.gives_reuse:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
            headers = {"X-Baton-Predicted-Cached-Tokens": str(cached), "x-baton-moved-bytes": "500"}
        choices = [{"text": "x", **({"token_ids": [t]} if self.gives_ids else {})} for t in answer]
        choices[-1]["finish_reason"] = "length"
        events = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": usage}]
        stream = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)
        return web.Response(text=f": hello\n\n{stream}data: [DONE]\n\n", headers=headers)


@pytest.fixture
def server():
    stand_in, app, loop = StandInEndpoint(), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/v1/models", stand_in.models)
    app.router.add_post("/v1/completions", stand_in.complete)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    stand_in.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield stand_in
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
