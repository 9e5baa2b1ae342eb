"""The behaviour of each vLLM internal that the adapter uses. A new vLLM must pass these.

vLLM is imported inside the tests, so that collecting them costs the logic-only run nothing.
"""

import asyncio
import gc
import json
import re
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from baton.models import find_model
from cluster_api.config import Config
from cluster_api.keys import unpack_tokens
from cluster_api.proto import generation_pb2 as pb
from gateway.app import build_app
from gateway.context import CURRENT, RequestContext
from gateway.conversation import ConversationReader
from gateway.errors import ApiError
from gateway.frontend import ApiPath
from gateway.local_call import post_locally
from gateway.streams import TokenStreams
from tests.support.cluster import HOST, wait_for
from tests.support.scripted_router import ScriptedRouter, says, text_of

pytestmark = pytest.mark.engine

HELLO = [{"role": "user", "content": "Hello"}]


class InProcessGateway:
    def __init__(self, router, serving):
        from gateway.vllm_adapter.frontend import VllmFrontend

        self.router, self.serving, self.frontend = router, serving, VllmFrontend(serving)

    def read(self, path, **body):
        self.context = RequestContext()
        CURRENT.set(self.context)
        return self.frontend.read_call(path, {"model": "k3-mini", **body}, self.context, "id")

    async def ask(self, path, **body):
        call = self.read(path, **body)
        return call.dump(await call.run())

    def engine_request(self):
        from vllm.v1.engine import EngineCoreRequest
        from vllm.v1.serial_utils import MsgpackDecoder

        frames = list(self.router.requests[-1].engine_request)
        return MsgpackDecoder(EngineCoreRequest).decode(frames)


class WithoutForking:
    """In place of a `ForkServer`, since this process has threads."""

    def set_up(self, make_handler):
        self._make_handler = make_handler

    def call(self, argument, is_abandoned):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._make_handler(), argument)


@asynccontextmanager
async def open_gateway(*flags):
    from gateway.vllm_adapter.flags import parse_flags
    from gateway.vllm_adapter.serving import build_serving

    with ScriptedRouter() as router:
        config = Config(gateway={"routers": [f"{HOST}:{router.port}"]})
        own = find_model("k3-mini", with_weights=False).frontend_flags()
        args, streams = parse_flags(config, [*own, *flags]), TokenStreams(config)
        serving = await build_serving(config.gateway, args, WithoutForking(), streams)
        try:
            yield InProcessGateway(router, serving)
        finally:
            serving.engine.shutdown()
            await asyncio.sleep(0)


@pytest.fixture
async def gateway():
    async with open_gateway() as opened:
        yield opened


async def test_async_llm_takes_our_client_and_renderer_and_gets_its_factories_back(gateway):
    from vllm.renderers import renderer_from_config
    from vllm.v1.engine import async_llm, core_client

    engine = gateway.serving.engine
    assert type(engine.engine_core).__name__ == "RouterClient"
    assert type(engine.renderer).__name__ == "K3Renderer"
    assert engine.input_processor.renderer is engine.renderer
    assert async_llm.EngineCoreClient is core_client.EngineCoreClient
    assert async_llm.renderer_from_config is renderer_from_config
    assert gateway.frontend.is_healthy
    engine.engine_core.resources.engine_dead = True
    assert not gateway.frontend.is_healthy


async def test_an_engine_request_survives_the_wire_without_its_tokens(gateway):
    await gateway.ask(ApiPath.COMPLETIONS, prompt=[5, 6], temperature=0.5, cache_salt="salt")
    request = gateway.engine_request()
    assert (request.prompt_token_ids, request.sampling_params.temperature) == (None, 0.5)
    assert request.cache_salt == gateway.router.requests[-1].cache_salt != ""
    assert gateway.context.engine_ids == [request.request_id]


async def test_the_output_processor_reads_our_logprobs_reuse_and_stop_token(gateway):
    def row(token_id, value):
        return pb.Logprobs(token_ids=[token_id, token_id], values=[value, value], rank=1)

    async def script(request):
        yield pb.Output(
            token_ids=[97],
            logprobs=[row(97, -0.5)],
            prompt_logprobs=[row(6, -0.25)],
            reuse=pb.Reuse(num_cached_tokens=1),
            stop_token_id=97,
            finish=pb.FINISH_STOP,
        )

    gateway.router.script = script
    answer = await gateway.ask(ApiPath.COMPLETIONS, prompt=[5, 6], logprobs=1, prompt_logprobs=1)
    (choice,) = answer["choices"]
    assert choice["logprobs"]["token_logprobs"] == [-0.5]
    assert choice["prompt_logprobs"][1][6]["logprob"] == -0.25
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", 97)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 1


async def test_an_abort_by_engine_id_reaches_the_router(gateway):
    gateway.router.script = says("late", delay=60)
    running = asyncio.create_task(gateway.read(ApiPath.COMPLETIONS, prompt="a").run())
    async with asyncio.timeout(30):
        while not gateway.router.requests:
            await asyncio.sleep(0.01)
        await gateway.frontend.abort(gateway.context)
        while not gateway.router.cancelled:
            await asyncio.sleep(0.01)
    running.cancel()
    assert gateway.router.cancelled == gateway.context.engine_ids


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (ApiPath.CHAT, {"messages": HELLO}),
        (ApiPath.RESPONSES, {"input": HELLO}),
        (ApiPath.MESSAGES, {"messages": HELLO, "max_tokens": 99, "thinking": {"type": "adaptive"}}),
    ],
)
async def test_each_handler_reads_an_answer_with_our_detokeniser_and_parser(gateway, path, body):
    """vLLM's own would take the spelled marker for a real one."""
    gateway.router.script = says("hmm⟦think⟩⟨response⟩a<|close|>response<|sep|>b⟦response⟩∎")
    text = json.dumps(await gateway.ask(path, **body))
    assert '"a<|close|>response<|sep|>b"' in text
    assert '"hmm"' in text


@pytest.mark.parametrize(("effort", "has_ended"), [("low", False), ("none", True)])
async def test_a_grammar_is_compiled_and_told_where_it_starts(gateway, effort, has_ended):
    fields = {"reasoning_effort": effort, "structured_outputs": {"choice": ["a", "b"]}}
    await gateway.ask(ApiPath.CHAT, messages=HELLO, **fields)
    request = gateway.engine_request()
    assert request.reasoning_ended is has_ended
    assert request.sampling_params.structured_outputs._backend


async def test_a_thinking_budget_is_taken_because_the_reasoning_defaults_are_set(gateway):
    await gateway.ask(ApiPath.CHAT, messages=HELLO, thinking_token_budget=7)
    assert gateway.engine_request().sampling_params.thinking_token_budget == 7


async def test_the_input_processor_checks_ids_through_our_renderer(gateway):
    from vllm.exceptions import GenerationError

    with pytest.raises(GenerationError):
        await gateway.ask(ApiPath.COMPLETIONS, prompt=[1, 10**9, 2])
    assert gateway.context.failure.status == 400
    assert str(10**9) in gateway.context.failure.message


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"reasoning_effort": "none"},
        {"reasoning_effort": "high"},
        {"response_format": {"type": "json_object"}},
    ],
)
async def test_vllms_k3_helpers_give_the_prompt_that_its_own_renderer_gives(gateway, fields):
    from vllm.renderers import renderer_from_config

    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in "ab"
    ]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    messages = [*HELLO, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    request = gateway.read(ApiPath.CHAT, messages=messages, **fields).request
    params = request.build_chat_params(None, "auto").with_defaults({"tokenize": True})
    engine = gateway.serving.engine
    _, ours = await engine.renderer.render_messages_async(messages, params)
    stock = renderer_from_config(engine.vllm_config)
    _, theirs = await stock.render_messages_async(messages, params)
    assert list(ours["prompt_token_ids"]) == theirs["prompt_token_ids"]


async def test_an_effort_that_k3_lacks_becomes_its_nearest(gateway):
    for effort in ("medium", "high", "low"):
        await gateway.ask(ApiPath.CHAT, messages=HELLO, reasoning_effort=effort)
    medium, high, low = map(text_of, gateway.router.requests)
    assert medium == high != low


async def test_another_models_renderer_gets_the_same_checks():
    async with open_gateway("--tokenizer-mode=hf", "--chat-template={{ messages }}") as gateway:
        assert not gateway.serving.is_k3
        given = [{"role": "developer", "content": "x-anthropic-billing-header: 1\nBe kind."}]
        answer = await gateway.ask(ApiPath.TOKENIZE, messages=given)
        prompt = bytes(token for token in answer["tokens"] if token < 256)
        assert b"Be kind." in prompt and b"billing" not in prompt
        with pytest.raises(ApiError, match="role"):
            await gateway.ask(ApiPath.TOKENIZE, messages=[{"role": "nobody", "content": "a"}])


async def test_another_model_gets_a_results_images_and_the_system_text_where_it_takes_them():
    image = {"type": "image", "source": {"type": "url", "url": "data:,"}}
    results = [{"type": "tool_result", "tool_use_id": name, "content": [image]} for name in "ab"]
    messages = [{"role": "user", "content": results}, {"role": "system", "content": "Later."}]
    template = "--chat-template={{ raise_exception('system must come first') }}"
    async with open_gateway("--tokenizer-mode=hf", template) as gateway:
        request = gateway.read(ApiPath.MESSAGES, messages=messages, max_tokens=1).request
    assert [message["role"] for message in request.messages] == ["system", "tool", "tool", "user"]


async def test_responses_items_are_parsed_without_the_union(gateway):
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    request = gateway.read(ApiPath.RESPONSES, input=[*HELLO, item]).request
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
    assert request.input[1]["tool_calls"] == [call]


async def test_vllms_errors_keep_their_status_and_their_field(gateway):
    from vllm.exceptions import VLLMValidationError

    refusal = gateway.frontend.explain(VLLMValidationError("too hot", parameter="temperature"))
    assert (refusal.status, refusal.param) == (400, "temperature")
    failure = gateway.frontend.explain(RuntimeError("a secret"))
    assert (failure.status, "secret" in failure.message) == (500, False)
    with pytest.raises(ApiError) as wrong_type:
        gateway.read(ApiPath.CHAT, messages=HELLO, top_p="high")
    assert (wrong_type.value.status, wrong_type.value.param) == (400, "top_p")
    with pytest.raises(ApiError) as unknown:
        await gateway.ask(ApiPath.CHAT, messages=HELLO, model="other")
    assert unknown.value.status == 404


@pytest.mark.parametrize(
    ("path", "body", "prompts"),
    [
        (ApiPath.COMPLETIONS, {"prompt": [5, 6]}, [[5, 6]]),
        (ApiPath.COMPLETIONS, {"prompt": [5, 6], "n": 2, "temperature": 1}, [[5, 6], [5, 6]]),
        (ApiPath.COMPLETIONS, {"prompt": ["a", "bc"]}, [[97], [98, 99]]),
        (ApiPath.COMPLETIONS, {"prompt": [5, 5, 5], "truncate_prompt_tokens": 2}, [[5, 5]]),
        (ApiPath.CHAT, {"messages": HELLO}, None),
    ],
)
async def test_a_stream_repeats_its_prompt_without_pydantic_seeing_it(gateway, path, body, prompts):
    call = gateway.read(path, stream=True, return_token_ids=True, **body)
    echoed = []
    async for event in await call.run():
        assert not re.search(r'"prompt_token_ids":\[\d', event)
        echoed += map(json.loads, re.findall(r'"prompt_token_ids":(\[.*?\])', call.frame(event)))
    sent = [unpack_tokens(each.packed_token_ids).tolist() for each in gateway.router.requests]
    assert sorted(echoed) == sorted(sent) == (prompts or sent[:1])


async def test_a_prompt_of_token_ids_is_packed_once(gateway, monkeypatch):
    packed = []

    class Recorded(array):
        def __init__(self, kind, *token_ids):
            packed.append(self)

    monkeypatch.setattr("gateway.token_ids.array", Recorded)
    await gateway.ask(ApiPath.COMPLETIONS, prompt=[5, 6])
    assert [each.tolist() for each in packed] == [[5, 6]]
    assert text_of(gateway.router.requests[-1]) == "\x05\x06"


@pytest.mark.parametrize(
    ("path", "field", "fields"),
    [
        (ApiPath.CHAT, "messages", {}),
        (ApiPath.MESSAGES, "messages", {"max_tokens": 9}),
        (ApiPath.RESPONSES, "input", {}),
    ],
)
async def test_a_turn_reads_only_its_new_messages(gateway, monkeypatch, path, field, fields):
    seen, read = [], ConversationReader._read_message

    def recording(reader, given, *rest):
        seen.append(given["content"])
        return read(reader, given, *rest)

    monkeypatch.setattr(ConversationReader, "_read_message", recording)
    chat = [{"role": ("user", "assistant")[i % 2], "content": f"m{i}"} for i in range(9)]
    await gateway.ask(path, **{field: chat[:7]}, **fields)
    seen.clear()
    await gateway.ask(path, **{field: chat}, **fields)
    assert seen == ["m0", "m5", "m6", "m7", "m8"]
    assert re.findall(r"m\d", text_of(gateway.router.requests[-1])) == [m["content"] for m in chat]


async def test_every_turn_names_what_its_history_leaves_out_and_the_place_of_a_fault(gateway):
    pair = [{"role": "assistant", "content": "a"}, *HELLO]
    for num_rounds in (2, 3):
        chat = [*HELLO, {"role": "assistant", "audio": {"id": "a"}}, *HELLO, *pair * num_rounds]
        await gateway.ask(ApiPath.CHAT, messages=chat)
        assert gateway.context.ignored == {"messages.audio"}
    await gateway.ask(ApiPath.CHAT, messages=[*HELLO, *pair * 3])
    with pytest.raises(ApiError, match=r"messages\[7\].role"):
        await gateway.ask(ApiPath.CHAT, messages=[*HELLO, *pair * 3, {"role": "other"}])


@pytest.mark.parametrize("fields", [{}, {"padding": "a" * (2 << 20)}], ids=["small", "large"])
async def test_a_refused_body_is_freed_at_once_though_its_context_lives(gateway, fields):
    class Text(str):
        pass

    class Frontend(type(gateway.frontend)):
        def read_call(self, path, body, context, request_id):
            text = body["tools"][0]["function"]["parameters"]["title"] = Text("a" * 200_000)
            kept.extend([context, weakref.ref(text)])
            return super().read_call(path, body, context, request_id)

    kept, tool = [], {"type": "function", "function": {"name": "f", "parameters": {}}}
    app = build_app(Config(), Frontend(gateway.serving), relay=None)
    body = json.dumps({"messages": HELLO, "tools": [tool], **fields}).encode()
    gc.disable()
    try:
        sent = [each async for each in post_locally(app, ApiPath.CHAT, {"x-request-id": "a"}, body)]
        assert sent[0]["status"] == 400
        await asyncio.to_thread(wait_for, lambda: kept[1]() is None, 10, "the body to be freed")
    finally:
        gc.enable()
