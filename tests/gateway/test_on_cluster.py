"""The vendors' SDKs against real workers. Grammars put words in the untrained model's mouth."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from jsonschema import validate

from k3_cpu.checkpoints.vocabulary import CLOSE, END_OF_MESSAGE, OPEN, SEP, control_id
from tests.support.agents import answer_with, call_of, make_agent
from tests.support.answers import fresh_salt, prompt_of
from tests.support.cluster import wait_for
from tests.support.schemas import SCHEMAS, without_repeats

# The model would otherwise spell each marker out of ordinary tokens, as a client's grammar allows.
MARKERS_FIRST = {ord("<"): -100} | {control_id(token): 100 for token in (OPEN, CLOSE, SEP)}
ENUM = {
    "type": "object",
    "properties": {"k": {"type": "string", "enum": ["a", "b"]}},
    "required": ["k"],
    "additionalProperties": False,
}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def sdks(cluster):
    options = {
        "api_key": "unused",
        "max_retries": 0,
        "_strict_response_validation": True,
        "default_headers": {"x-baton-route": "disaggregated"},
    }
    with (
        openai.OpenAI(base_url=f"{cluster.url}/v1", **options) as first,
        anthropic.Anthropic(base_url=cluster.url, **options) as second,
    ):
        yield first, second


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_each_turn_of_a_tool_loop_finds_its_history_cached(cluster, sdks, api):
    agent, salt, last = make_agent(api, *sdks, cluster.model, stream=True), fresh_salt(), None
    for number in range(3):
        words = answer_with(call_of(number), reasoning="Hm.", text="").removesuffix("∎")
        words = words.replace("⟨", OPEN).replace("⟦", CLOSE).replace("⟩", SEP)
        # Only this kind of grammar admits control tokens.
        tag = {"type": "structural_tag", "format": {"type": "const_string", "value": words}}
        grammar = {"structural_tag": json.dumps(tag)}
        turn = agent.turn(structured_outputs=grammar, logit_bias=MARKERS_FIRST, cache_salt=salt)
        assert (turn.reasoning, turn.calls[0][1:]) == ("Hm.", ("read", {"path": str(number)}))
        if last is None:
            assert turn.num_cached_tokens == 0
        else:  # all but the answer's last token, which the model was never fed
            assert turn.num_cached_tokens >= last.num_prompt_tokens + last.num_output_tokens - 1
        agent.answer([(turn.calls[0][0], f"the text of file {number}")])
        agent.stream, last = not agent.stream, turn


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "g"}}])
def test_a_forced_call_follows_the_reasoning(cluster, sdks, choice):
    functions = ({"name": name, "parameters": ENUM, "strict": True} for name in "fg")
    tools = [{"type": "function", "function": function} for function in functions]
    answer = sdks[0].chat.completions.create(
        model=cluster.model,
        messages=HELLO,
        tools=tools,
        tool_choice=choice,
        max_tokens=300,
        seed=1,
        parallel_tool_calls=False,
        extra_body={"thinking": {"type": "enabled", "budget_tokens": 4}},
    )
    message = answer.choices[0].message
    assert message.reasoning_content and not message.content
    assert message.tool_calls[0].function.name in ("fg" if choice == "required" else "g")
    assert message.tool_calls[0].function.arguments in ('{"k": "a"}', '{"k": "b"}')


def test_json_output_fits_its_schema(cluster, sdks):
    answer = sdks[0].responses.create(
        model=cluster.model,
        input="hello",
        reasoning={"effort": "none"},
        text={"format": {"type": "json_schema", "name": "n", "schema": ENUM}},
        max_output_tokens=200,
        extra_body={"seed": 1, "logit_bias": {ord(" "): -100}},
    )
    assert "".join(answer.output_text.split()) in ('{"k":"a"}', '{"k":"b"}')


def test_what_is_sampled_under_a_schema_validates_and_the_next_turn_resumes_after_it(cluster, sdks):
    schemas = []

    @settings(
        derandomize=True, max_examples=16, database=None, suppress_health_check=[*HealthCheck]
    )
    @given(SCHEMAS)
    def draw(schema):
        schemas.append(schema)

    def converse(number, schema):
        """Whether the answer finished, and whether the encoder spells it as the model did."""
        function = {"name": "f", "parameters": schema, "strict": True}
        extra, bias = {"cache_salt": fresh_salt()}, dict.fromkeys(b'"]},', 7)
        fields = {"model": cluster.model, "seed": number, "logit_bias": bias, "extra_body": extra}
        # A forced call or a `response_format` would put a notice before the answer, which the
        # next prompt lacks. So a bias asks for the call, and `structured_outputs` for JSON.
        if number % 2:
            # The model's own logit for a marker is as low as -50.
            bias |= {control_id(CLOSE): 70, control_id(OPEN): 100}
            fields["tools"] = [{"type": "function", "function": function}]
            fields["parallel_tool_calls"] = False
        else:
            extra |= {"structured_outputs": {"json": schema}, "thinking": {"budget_tokens": 4}}
        first = sdks[0].chat.completions.create(messages=HELLO, max_tokens=400, **fields)
        (choice,), used = first.choices, first.usage
        if choice.finish_reason == "length":
            return False, False
        calls = choice.message.tool_calls or ()
        arguments = [call.function.arguments for call in calls]
        for text in arguments if number % 2 else [choice.message.content]:
            validate(json.loads(text, object_pairs_hook=without_repeats), schema)
        assert calls or not number % 2
        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls]
        history = [*HELLO, choice.message.to_dict(), *(results or HELLO)]
        # Where the answer is parked: a busy router may find a short one cheaper to compute again.
        fields["extra_headers"] = {"x-baton-route": "local"}
        second = sdks[0].chat.completions.create(messages=history, max_tokens=1, **fields)
        # `1.50` or `\\u0041` comes back as `1.5` or `A`, and then the prompt differs from there on.
        is_same = all(
            json.dumps(json.loads(text), ensure_ascii=False) == text for text in arguments
        )
        known = used.total_tokens - 1 if is_same else used.prompt_tokens - 64
        assert second.usage.prompt_tokens_details.cached_tokens >= known, choice
        return True, is_same

    draw()
    with ThreadPoolExecutor(len(schemas)) as threads:
        outcomes = list(threads.map(converse, range(len(schemas)), schemas))
    for kind in (outcomes[::2], outcomes[1::2]):  # JSON answers, and calls
        assert kind.count((True, True)) >= len(kind) * 2 // 3, outcomes


def test_n_seeds_logprobs_echo_and_min_tokens_cross_prefill_and_decode(cluster):
    def post(route, **fields):
        body = {"prompt": prompt_of(90), "max_tokens": 6, "seed": 5, "cache_salt": fresh_salt()}
        response = cluster.http.post(
            "/v1/completions", json=body | fields, headers={"x-baton-route": route}
        )
        assert response.status_code == 200, response.text
        return response.json()["choices"]

    for fields in (
        {"n": 3, "logprobs": 2, "ignore_eos": True},
        {"min_tokens": 4, "logit_bias": {control_id(END_OF_MESSAGE): 100}, "logprobs": 0},
        {"echo": True, "logprobs": 1, "ignore_eos": True},
        {"prompt_logprobs": 1, "logprobs": 0, "ignore_eos": True},
    ):
        split, local = post("disaggregated", **fields), post("local", **fields)
        assert len({choice["text"] for choice in split}) == fields.get("n", 1)
        for ours, theirs in zip(split, local, strict=True):
            assert ours["text"] == theirs["text"]
            values = [choice["logprobs"]["token_logprobs"][1:] for choice in (ours, theirs)]
            assert values[0] == pytest.approx(values[1], abs=1e-4)
            assert len(values[0]) + 1 == (
                5 if "min_tokens" in fields else 6 + 90 * ("echo" in fields)
            )
    assert len(split[0]["prompt_logprobs"]) == 90
    wait_for(lambda: not any(w["running"] or w["leased_bytes"] for w in cluster.workers()))


def test_a_text_model_refuses_an_image(cluster):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    response = cluster.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": [part]}]}
    )
    assert response.status_code == 400 and "does not take images" in response.text
