"""Tools, formats, stop strings and Moonshot's fields in each API, over a scripted router."""

import json
import re

import pytest

from cluster_api.proto import generation_pb2 as pb
from tests.support.agents import (
    SCHEMA,
    answer_with,
    bodies,
    call_of,
    events_of,
    json_format,
)
from tests.support.scripted_router import says, text_of, tokens_of

CHAT, RESPONSES, MESSAGES = PATHS = list(bodies())[1:]
each_api = pytest.mark.parametrize("path", PATHS)
streamed_and_whole = pytest.mark.parametrize("stream", [False, True])


def tool(path, name="read", schema=SCHEMA, **fields):
    if path == MESSAGES:
        return {"name": name, "input_schema": schema, **fields}
    function = {"name": name, "parameters": schema, **fields}
    return {"type": "function", **({"function": function} if path == CHAT else function)}


def post(http, path, **fields):
    return http.post(path, json={**bodies()[path], **fields})


def sent(router):
    """The engine's request, in which a grammar's text can be searched."""
    return b"".join(router.requests[-1].engine_request).decode(errors="replace").replace("\\", "")


@pytest.mark.parametrize("step", [1, 500])
def test_a_stop_string_applies_to_the_answers_text_only(agent, api, router, step):
    stop = {"stop_sequences" if api == "messages" else "stop": ["Q:"]}
    router.script = says(answer_with(call_of("Q: a"), reasoning="Q: what? Q", text=": Q"), step)
    turn = agent.turn(**stop)
    assert (turn.reasoning, turn.text, turn.calls[0][2]) == ("Q: what? Q", ": Q", {"path": "Q: a"})
    agent.answer([(turn.calls[0][0], "done")])
    router.script = says(answer_with(call_of("a"), reasoning="Q: why", text="Four. Q: next"), step)
    turn = agent.turn(**stop)
    assert (turn.reasoning, turn.text, turn.calls) == ("Q: why", "Four. ", [])


def test_a_marker_that_is_spelled_under_a_grammar_stays_text(agent, api, router):
    reasoning = "The file has <|close|>think<|sep|> in it."
    router.script = says(answer_with(call_of("a"), reasoning=reasoning), step=3)
    single = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    turn = agent.turn(**(single if api == "messages" else {"parallel_tool_calls": False}))
    assert (turn.reasoning, turn.text) == (reasoning, "Reading.")
    assert "Token(257)" in sent(router)


@each_api
@streamed_and_whole
@pytest.mark.parametrize("finish", [pb.FINISH_STOP, pb.FINISH_REPETITION, pb.FINISH_LENGTH])
def test_a_call_that_was_cut_is_never_reported_as_whole(http, router, path, stream, finish):
    async def cuts(request):
        text = answer_with(call_of("rm -r /tmp/x")).partition("tmp")[0]
        yield pb.Output(token_ids=tokens_of(text), finish=finish)

    router.script = cuts
    text = post(http, path, tools=[tool(path)], stream=stream).text
    said = {CHAT: '"finish_reason":"length"', MESSAGES: '"stop_reason":"max_tokens"'}
    assert said.get(path, '"reason":"max_output_tokens"') in text
    if path == RESPONSES:  # an agent runs a call as soon as its item is done
        calls = re.findall(r'{"arguments":.*?"status":"(\w+)"', text)
        assert "incomplete" in calls and "completed" not in calls


def test_a_custom_tools_call_says_whether_it_was_cut(http, router):
    whole = answer_with(call_of("a patch").replace("path", "input"))
    for answer, status in ((whole, "completed"), (whole.partition(" patch")[0], "incomplete")):
        router.script = says(answer, step=9)
        response = post(http, RESPONSES, tools=[{"type": "custom", "name": "read"}], stream=True)
        done = [e["item"] for e in events_of(response) if e["type"] == "response.output_item.done"]
        last = post(http, RESPONSES, tools=[{"type": "custom", "name": "read"}]).json()["output"][
            -1
        ]
        for item in (done[-1], last):
            assert (item["type"], item["status"]) == ("custom_tool_call", status)


def test_a_json_format_beside_tools_leaves_room_for_a_call(agent, api, router):
    wanted = json_format({"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}[api])
    router.script = says(answer_with(call_of("a"), text=""), step=9)
    turn = agent.turn(**wanted)
    assert (turn.text, turn.calls[0][1:]) == ("", ("read", {"path": "a"}))
    assert '"call tool="read" index=""' in sent(router) and '""path": "' in sent(router)
    agent.answer([(turn.calls[0][0], "done")])
    router.script = says('Hm.⟦think⟩⟨response⟩{"path": "a"}⟦response⟩⟦message⟩∎', step=9)
    turn = agent.turn(**wanted)
    assert (turn.reasoning, turn.text, turn.calls) == ("Hm.", '{"path": "a"}', [])


@each_api
@streamed_and_whole
def test_a_strict_tool_is_held_past_a_nullable_or_a_ref(http, router, path, stream):
    properties = {"n": {"type": ["integer", "null"]}, "c": {"$ref": "#/$defs/colour"}}
    schema = {"type": "object", "properties": properties, "$defs": {"colour": {"const": "teal"}}}
    response = post(http, path, tools=[tool(path, schema=schema, strict=True)], stream=stream)
    assert response.is_success and "x-baton-ignored" not in response.headers
    assert '"teal"' in sent(router) and '"null"' in sent(router)
    assert '"boolean""' not in sent(router)  # as it would be if any argument were admitted


def test_a_clients_own_choice_beside_tools_leaves_room_for_a_call(http, router):
    assert post(http, CHAT, tools=[tool(CHAT)], structured_outputs={"choice": ["yes"]}).is_success
    assert 'call tool="read"' in sent(router) and '"yes"' in sent(router)


@each_api
@pytest.mark.parametrize("schema", [{"type": None}, {"required": None}, {"type": "banana"}])
@streamed_and_whole
def test_a_loose_schema_is_shown_as_it_is(http, router, path, schema, stream):
    forced, tools = {"type": "any"} if path == MESSAGES else "required", [tool(path, schema=schema)]
    assert post(http, path, tools=tools, tool_choice=forced, stream=stream).is_success
    assert json.dumps(schema, separators=(",", ":"))[1:-1] in text_of(router.requests[0])


@each_api
def test_a_wrong_tool_is_refused_by_name(http, router, path):
    for tools, words in (
        ([tool(path, "twin")] * 2, "two tools are named 'twin'"),
        ([tool(path, 'a "b"')], """the name 'a "b"'"""),
        ([tool(path, "odd", strict="yes")], "`strict` of 'odd'"),
        ([tool(path, "bad", {"required": None}, strict=True)], "tool 'bad'"),
        ([tool(path, "lost", {"$ref": "#/$defs/gone"}, strict=True)], "tool 'lost' has a $ref"),
    ):
        for stream in (False, True):
            response = post(http, path, tools=tools, stream=stream)
            assert response.status_code == 400 and words in response.json()["error"]["message"]
    if path != MESSAGES:
        assert "`strict`" in post(http, path, **json_format(path, strict="yes")).text
    assert router.requests == []


@each_api
def test_a_name_may_have_any_letters_and_a_slash(http, path):
    assert post(http, path, tools=[tool(path, "读取"), tool(path, "files/read")]).is_success


@each_api
@streamed_and_whole
@pytest.mark.parametrize("is_call", [False, True])
def test_a_keyword_that_no_grammar_holds_is_checked_before_the_value_ends(
    http, router, path, stream, is_call
):
    schema = {"type": "object", "properties": {"k": {"type": "array", "uniqueItems": True}}}
    fields = (
        {"tools": [tool(path, "f", schema, strict=True)]} if is_call else json_format(path, schema)
    )
    if path == MESSAGES:
        fields["thinking"] = {"type": "adaptive"}

    def ask(value):
        call = f'⟨call tool="f" index="1"⟩⟨argument key="k" type="array"⟩{value}⟦argument⟩⟦call⟩'
        text = f'Hm.⟦think⟩⟨response⟩{{"k": {value}}}⟦response⟩⟦message⟩∎'
        router.script = says(answer_with(call) if is_call else text, 9, pause=0.002)
        return post(http, path, stream=stream, **fields)

    good, bad = ask("[1, 2]"), ask("[1, 1]")
    assert good.is_success and '"error":{' not in good.text
    assert good.headers["x-baton-ignored"].endswith("f.uniqueItems" if is_call else ".uniqueItems")
    subject = "call of 'f'" if is_call else "answer"
    assert f"the model's {subject} breaks `uniqueItems` at $.k" in bad.text
    assert bad.status_code == 400 or stream
    ends = '"finish_reason":"', "message_stop", "response.completed", "arguments.done"
    assert not any(end in bad.text for end in ends)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@streamed_and_whole
def test_allowed_tools_limits_the_calls_and_leaves_the_declarations(http, router, path, stream):
    def choice(name):
        named = {"function": {"name": name}} if path == CHAT else {"name": name}
        allowed = {"mode": "auto", "tools": [{"type": "function", **named}]}
        return {
            "type": "allowed_tools",
            **({"allowed_tools": allowed} if path == CHAT else allowed),
        }

    tools = [tool(path, "read"), tool(path, "erase")]
    assert post(http, path, tools=tools).is_success and "Token(" not in sent(router)
    assert post(http, path, tools=tools, tool_choice=choice("read"), stream=stream).is_success
    assert 'call tool="read"' in sent(router) and 'call tool="erase"' not in sent(router)
    assert text_of(router.requests[0]) == text_of(router.requests[1])
    assert "'other' is not in" in post(http, path, tools=tools, tool_choice=choice("other")).text


@each_api
@streamed_and_whole
@pytest.mark.parametrize(
    ("thinking", "own_effort", "effort", "ignored"),
    [
        ({"effort": "low", "keep": "all"}, None, "low", None),
        ({"effort": "low"}, "max", "low", "OWN"),
        ({"type": "enabled", "keep": "none"}, "high", "high", "thinking.keep"),
        ({"type": "disabled", "effort": "low"}, None, None, "thinking.effort"),
    ],
)
def test_thinking_follows_moonshots_rules(
    http, router, path, stream, thinking, own_effort, effort, ignored
):
    field = {CHAT: "reasoning_effort", RESPONSES: "reasoning", MESSAGES: "output_config"}[path]
    own = {field: own_effort if path == CHAT else {"effort": own_effort}}
    if ignored == "OWN":
        ignored = field if path == CHAT else f"{field}.effort"
    response = post(http, path, thinking=thinking, stream=stream, **own)
    assert response.is_success and response.headers.get("x-baton-ignored") == ignored
    prompt = text_of(router.requests[0])
    assert prompt.endswith("⟨think⟩" if effort else "⟨response⟩")
    assert (f"Effort: {effort}" in prompt) if effort else ("Effort" not in prompt)


def test_a_partial_message_is_continued(agent, api, router):
    router.script = says('"k": 1}⟦response⟩⟦message⟩∎')
    agent.history.append({"role": "assistant", "content": "{", "partial": True})
    assert agent.turn().text == '"k": 1}'
    assert text_of(router.requests[0]).endswith("⟨response⟩{")


def test_a_format_is_not_enforced_on_a_partial_message(http, router):
    partial = {"role": "assistant", "content": "{", "reasoning_content": "why", "partial": True}
    messages = [{"role": "user", "content": "ask"}, partial]
    response = post(http, CHAT, messages=messages, response_format={"type": "json_object"})
    assert text_of(router.requests[0]).endswith("⟨think⟩why⟦think⟩⟨response⟩{")
    assert response.headers["x-baton-ignored"] == "response_format"
    assert '"{"' not in sent(router)  # or the grammar would open the object again
