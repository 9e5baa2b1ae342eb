"""The gateway on Moonshot's own tokenizer class and chat encoder, over a scripted router."""

import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from baton.models import ModelFiles
from cluster_api.keys import unpack_tokens
from cluster_api.proto import generation_pb2 as pb
from tests.support import moonshot
from tests.support.agents import SCHEMA, bodies, json_format
from tests.support.groups import for_group
from tests.support.scripted_router import ScriptedRouter, gateway_over

pytestmark = pytest.mark.engine

CHAT, RESPONSES, MESSAGES = PATHS = list(bodies())[1:]
ANSWER = (
    "why<|close|>think<|sep|><|open|>response<|sep|>the é<|close|>response<|sep|><|end_of_msg|>"
)


@contextmanager
def open_gateway(folder):
    from transformers import AutoTokenizer

    model = moonshot.write_checkpoint(folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=True)

    async def script(request):
        yield pb.Output(token_ids=tokenizer.encode(ANSWER), finish=pb.FINISH_STOP)

    flags = ModelFiles(model, is_k3=True, is_seeded=True).frontend_flags()
    own = f"--model={model}", "--set=served_model_name=k3", "--", *flags
    with ScriptedRouter() as router, gateway_over(router, folder, *own) as http:
        router.script = script
        yield SimpleNamespace(router=router, http=http, tokenizer=tokenizer)


@pytest.fixture
def real(tmp_path_factory):
    return for_group(lambda: open_gateway(tmp_path_factory.mktemp("moonshot")))


def prompt_of(real, path, **fields):
    response = real.http.post(path, json={**bodies()[path], **fields})
    assert response.status_code == 200, response.text
    return unpack_tokens(real.router.requests[-1].packed_token_ids).tolist()


TEXTS = st.sampled_from(["", " ", "the message", "é 😀\n", '<|sep|>"&', "[EOS]"])
PARTS = TEXTS | st.lists(st.builds(lambda t: {"type": "text", "text": t}, TEXTS), max_size=2)
ARGUMENTS = st.sampled_from(["", "{}", '{"b":1.50,"a":[null,{"é":"<|sep|>"}],"c":"t"}', '{"cut'])
FUNCTIONS = st.fixed_dictionaries(
    {}, optional={"description": TEXTS, "parameters": st.just(SCHEMA), "strict": st.booleans()}
)


@st.composite
def conversations(draw):
    def tools(*names):
        return [{"type": "function", "function": {"name": n, **draw(FUNCTIONS)}} for n in names]

    messages = []
    for turn in range(draw(st.integers(1, 5))):
        kind = draw(st.sampled_from(["system", "user", "user", "assistant", "assistant", "tools"]))
        if kind == "tools":
            messages.append({"role": "system", "content": "", "tools": tools(f"late{turn}")})
            continue
        messages.append({"role": kind, "content": draw(PARTS)})
        if draw(st.integers(0, 4)) == 4:
            messages[-1]["name"] = 'A "name"'
        if kind == "assistant":
            calls = [
                {"id": f"c{turn}{i}", "function": {"name": name, "arguments": draw(ARGUMENTS)}}
                for i, name in enumerate(draw(st.lists(st.sampled_from("fg"), max_size=3)))
            ]
            messages[-1] |= {"reasoning_content": draw(TEXTS), "tool_calls": calls}
            for call in draw(st.permutations(calls)):
                messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": draw(PARTS)}
                )
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    options = {}
    if draw(st.booleans()):
        options["tools"] = tools("f", "g")
        options["tool_choice"] = draw(st.sampled_from(["auto", "none", "required"]))
    if wanted := draw(st.sampled_from([None, None, {"type": "json_object"}, schema])):
        options["response_format"] = wanted
    return messages, options, draw(st.sampled_from([None, "none", "low", "high", "max"]))


def test_prompt_ids_equal_moonshots_cold_and_cached(real):
    @settings(
        derandomize=True,
        deadline=None,
        max_examples=150,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(conversations())
    def check(conversation):
        messages, options, effort = conversation
        theirs = {"thinking": effort != "none"} | ({"thinking_effort": effort} if effort else {})
        expected = real.tokenizer.apply_chat_template(
            messages, tokenize=True, add_generation_prompt=True, **options, **theirs
        )
        for _ in range(2):
            ids = prompt_of(real, CHAT, messages=messages, reasoning_effort=effort, **options)
            assert real.tokenizer.decode(ids) == real.tokenizer.decode(expected)
            assert ids == expected

    check()
    assert "the cache is off" not in real.http.child.log.read_text()


def test_each_api_gives_moonshots_ids_for_one_conversation(real):
    user, arguments = {"role": "user", "content": "ask"}, {"path": "é"}
    function = {"name": "f", "arguments": json.dumps(arguments)}
    chat = [
        {"role": "system", "content": "rules"},
        user,
        {
            "role": "assistant",
            "reasoning": "why",
            "tool_calls": [{"id": "a", "function": function}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "F"},
    ]
    declared = {"name": "f", "parameters": SCHEMA}
    expected = real.tokenizer.apply_chat_template(
        chat, [{"type": "function", "function": declared}], True, add_generation_prompt=True
    )
    items = [
        user,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "why"}]},
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": "F"},
    ]
    tools = [{"type": "function", **declared}]
    assert prompt_of(real, RESPONSES, input=items, instructions="rules", tools=tools) == expected
    use = {"type": "tool_use", "id": "a", "name": "f", "input": arguments}
    messages = [
        user,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "why"}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "F"}]},
    ]
    fields = {"tools": [{"name": "f", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
    assert prompt_of(real, MESSAGES, messages=messages, system="rules", **fields) == expected


@pytest.mark.parametrize("path", PATHS)
def test_a_request_is_answered_with_the_checkpoints_defaults_and_logs_no_warning(real, path):
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.serial_utils import MsgpackDecoder

    before = len(real.http.child.log.read_text())
    for stream in (False, True):
        assert "the é" in real.http.post(path, json=bodies(stream=stream)[path]).text
    frames = list(real.router.requests[-1].engine_request)
    too_long = real.http.post(path, json=bodies(" the" * 300_000)[path])
    assert too_long.status_code == 400 and "131072" in too_long.text
    assert not re.search("(?i)warn|calling super", real.http.child.log.read_text()[before:])
    params = MsgpackDecoder(EngineCoreRequest).decode(frames).sampling_params
    assert {"temperature": params.temperature, "top_p": params.top_p} == moonshot.SAMPLING_DEFAULTS


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_keyword_is_served_and_named_if_no_grammar_holds_it(real, path, stream):
    def ignored(schema):
        body = bodies(stream=stream)[path] | json_format(path, schema, strict=True)
        response = real.http.post(path, json=body)
        assert response.is_success, response.text
        return response.headers.get("x-baton-ignored")

    assert ignored({"type": "integer", "multipleOf": 3}) is None
    assert ignored({"type": "array", "uniqueItems": True}).endswith(".uniqueItems")


def test_the_prompt_can_be_echoed_and_counted(real):
    ids = prompt_of(real, CHAT)
    for stream in (False, True):
        body = bodies(stream=stream, return_token_ids=True)[CHAT]
        assert json.dumps(ids, separators=(",", ":")) in real.http.post(CHAT, json=body).text
    assert real.http.post(CHAT, json=bodies(echo=True, n=2)[CHAT]).is_success
    assert real.http.post("/tokenize", json=bodies()[CHAT]).json()["tokens"] == ids
    assert prompt_of(real, CHAT, truncate_prompt_tokens=9) in (ids[-9:], ids[:9])
