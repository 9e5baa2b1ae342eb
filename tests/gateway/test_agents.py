"""What agents send and get, over a scripted router."""

import json
import random
import re

import pytest

from tests.support.agents import SCHEMA, answer_with, bodies, call_of, events_of
from tests.support.scripted_router import says, text_of, tokens_of

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
TOOL = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}
MARKERS = "<|close|>argument<|sep|><|end_of_msg|><|open|>message<|sep|>"


def post(http, path, **fields):
    response = http.post(path, json={**bodies()[path], **fields})
    assert response.status_code == 200, response.text
    return response


def test_twenty_turns_with_reversed_results_each_extend_the_last(agent, router):
    ids, known = set(), ""
    for number in range(20):
        answer = answer_with(call_of(f"a{number}"), call_of(MARKERS, 2))
        router.script = says(answer, step=40)
        turn = agent.turn()
        assert (turn.reasoning, turn.text) == ("Let me look.", "Reading.")
        assert [call[2] for call in turn.calls] == [{"path": f"a{number}"}, {"path": MARKERS}]
        prompt = text_of(router.requests[-1])
        assert prompt.startswith(known)
        if known:
            assert prompt[len(known) :].startswith(
                '⟨message role="tool" tool="read" index="1"⟩first⟦message⟩∎'
                f'⟨message role="tool" tool="read" index="2"⟩{MARKERS}⟦message⟩∎'
            )
        known = prompt + answer
        ids |= {call[0] for call in turn.calls}
        agent.answer([(turn.calls[1][0], MARKERS), (turn.calls[0][0], "first")])
    assert len(ids) == 40


def test_missing_closers_lose_no_call(agent, router):
    router.script = says(f"why⟨response⟩so⟨tools⟩{call_of('a').removesuffix('⟦call⟩')}∎", step=1)
    turn = agent.turn()
    assert (turn.reasoning, turn.text, turn.calls[0][1:]) == ("why", "so", ("read", {"path": "a"}))


def test_a_long_argument_arrives_as_it_is_produced(http, router):
    value = 'line "one"\n\\ é ' * 3200
    unfinished = answer_with(call_of(value)).partition("⟦argument⟩")[0]

    async def never_ends(request):
        async for output in says(unfinished, step=500)(request):
            output.ClearField("finish")
            yield output

    router.script, arguments = never_ends, ""
    body = {**bodies(stream=True)[CHAT], "tools": [TOOL]}
    with http.stream("POST", CHAT, json=body) as response:
        for event in events_of(response):
            for call in event["choices"][0]["delta"].get("tool_calls", ()):
                arguments += call["function"]["arguments"]
            if len(arguments) == len(json.dumps({"path": value}, ensure_ascii=False)) - 2:
                break
    assert json.loads(arguments + '"}') == {"path": value}


def test_claude_codes_reminders_billing_line_and_key_order_change_no_earlier_token(http, router):
    history, known, shuffle = [], "", random.Random(0)
    router.script = says(answer := "why⟦think⟩⟨response⟩done⟦response⟩⟦message⟩∎")
    for number in range(10):
        history += [
            {"role": "user", "content": [{"type": "text", "text": f"step {number}"}]},
            {"role": "system", "content": f"<system-reminder>{number}</system-reminder>"},
        ]
        system = [f"x-anthropic-billing-header: cch={number};", "You are Claude Code."]
        schema = dict(shuffle.sample(list(SCHEMA.items()), len(SCHEMA)))
        reply = post(
            http,
            MESSAGES,
            system=[{"type": "text", "text": text} for text in system],
            messages=history,
            tools=[{"name": "read", "input_schema": schema}],
            thinking={"type": "adaptive"},
        )
        prompt = text_of(router.requests[-1])
        assert prompt.startswith(known)
        assert f"<system-reminder>{number}" in prompt and "billing" not in prompt
        known = prompt + answer
        history.append({"role": "assistant", "content": reply.json()["content"]})


def test_a_tool_that_is_loaded_later_changes_no_earlier_token(http, router):
    def tool(name, **fields):
        return {"name": name, "description": f"about {name}", "input_schema": SCHEMA, **fields}

    reference = {"type": "tool_reference", "tool_name": "found"}
    call = {"type": "tool_use", "id": "c", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [reference]}
    search = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    changes = (
        {"type": "tool_reference", "name": "found"},
        {"type": "tool_definition", "definition": tool("added")},
    )
    additions = [{"type": "tool_addition", "tool": change} for change in changes]
    tools, history, known = [tool("hidden", defer_loading=True), tool("search")], [], ""
    for new_tools, messages, declared in (
        ([], [{"role": "user", "content": "ask"}], ["search"]),
        ([tool("found", defer_loading=True)], search, ["search", "found"]),
        ([], [{"role": "system", "content": additions}], ["search", "found", "added"]),
    ):
        tools, history = new_tools + tools, history + messages
        post(http, MESSAGES, tools=tools, messages=history)
        prompt = text_of(router.requests[-1])
        assert prompt.startswith(known)
        assert re.findall(r"about (\w+)", prompt) == declared
        known = prompt.rpartition('⟨message role="assistant"⟩')[0]


def test_the_router_is_told_where_the_system_prompt_and_the_history_end(http, router):
    messages = [{"role": "developer", "content": "rules"}, {"role": "user", "content": "ask"}]
    post(http, CHAT, messages=messages, tools=[TOOL], tool_choice="none")
    (request,) = router.requests
    system_end, history_end = request.checkpoints
    tokens = tokens_of(text_of(request))
    for end, text in (
        (system_end, 'role="system"⟩rules⟦message⟩∎'),
        (history_end, "ask⟦message⟩∎"),
    ):
        assert tokens[:end][-len(tokens_of(text)) :] == tokens_of(text)


def test_tools_on_a_system_message_are_declared_in_place_and_can_be_called(http, router):
    router.script = says(answer_with(call_of("a")))
    late = {"role": "system", "content": "more", "tools": [TOOL]}
    reply = post(http, CHAT, messages=[{"role": "user", "content": "ask"}, late]).json()
    prompt = text_of(router.requests[0])
    assert prompt.index("ask") < prompt.index("more") < prompt.index('"name":"read"')
    assert reply["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("path", "fields", "wanted", "opener"),
    [
        (CHAT, {}, "", "think"),
        (CHAT, {"thinking": {"type": "disabled"}}, "", "response"),
        (CHAT, {"thinking": {"type": "enabled", "effort": "low"}}, "Effort: low", "think"),
        (RESPONSES, {"reasoning": {"effort": "medium"}}, "Effort: high", "think"),
        (RESPONSES, {"reasoning": {"effort": "none"}}, "", "response"),
        (MESSAGES, {}, "", "response"),
        (
            MESSAGES,
            {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2000},
            *("", "think"),
        ),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
            *('"required":["path"]', "think"),
        ),
        (
            CHAT,
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "schema": SCHEMA},
                }
            },
            *('"required":["path"]', "think"),
        ),
    ],
)
def test_a_requests_options_reach_the_prompt(http, router, path, fields, wanted, opener):
    post(http, path, **fields)
    prompt = text_of(router.requests[0])
    assert wanted in prompt and prompt.endswith(f"⟨{opener}⟩")


def test_a_final_assistant_message_is_continued(http, router):
    messages = [{"role": "user", "content": "ask"}, {"role": "assistant", "content": "It is"}]
    router.script = says(" so⟦response⟩∎")
    assert post(http, MESSAGES, messages=messages).json()["content"][0]["text"] == " so"
    assert text_of(router.requests[0]).endswith('role="assistant"⟩⟨response⟩It is')


def test_a_stop_string_matches_text_and_never_a_marker(http, router):
    router.script = says("why⟦think⟩⟨response⟩one response two∎", step=7)
    (choice,) = post(http, CHAT, stop=["response"]).json()["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("one ", "response")


def test_a_call_cut_off_by_max_tokens_says_so(http, router):
    router.script = says(answer_with(call_of("a long path")).partition(" path")[0])
    tools = [{"name": "read", "input_schema": SCHEMA}]
    reply = post(http, MESSAGES, tools=tools, thinking={"type": "adaptive"}).json()
    assert (reply["stop_reason"], reply["content"][-1]["input"]) == ("max_tokens", {})


def test_codexs_tools_are_taken_and_what_has_no_effect_is_named(http, router):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [{"type": "web_search"}, {"type": "custom", "name": "apply_patch", "format": grammar}]
    parts = [{"type": "output_text", "text": text} for text in ("first ", "second")]
    items = [{"role": "assistant", "content": parts}, {"role": "user", "content": "ask"}]
    reply = post(http, RESPONSES, tools=tools, input=items, **{"odd\nfield": 1})
    assert reply.headers["x-baton-ignored"] == "odd%0Afield, tools.format, tools.web_search"
    prompt = text_of(router.requests[0])
    assert "start: PATCH" in prompt and "first second" in prompt


def test_counting_and_tokenising_agree_with_generation(http, router, anthropic_sdk):
    messages = [{"role": "user", "content": "héllo"}]
    used = post(http, MESSAGES, messages=messages).json()["usage"]
    counted = anthropic_sdk.messages.count_tokens(model="k3", messages=messages)
    assert counted.input_tokens == used["input_tokens"] + used["cache_read_input_tokens"]
    post(http, CHAT, messages=messages)
    tokens = http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens == tokens_of(text_of(router.requests[-1]))
    assert "héllo" in http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
