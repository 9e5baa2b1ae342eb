"""Answers as the Open Responses schema and the vendors' SDKs define them."""

import openai
import pytest
from openresponses_types import types as spec
from pydantic import BaseModel

from cluster_api.proto.generation_pb2 import Error
from tests.support.agents import SCHEMA, answer_with, bodies, call_of, events_of
from tests.support.scripted_router import says

_, CHAT, RESPONSES, MESSAGES = bodies()
EVENTS = {
    next(iter(model.model_fields["type"].annotation)).value: model
    for name, model in vars(spec).items()
    if name.endswith("StreamingEvent") and issubclass(model, BaseModel)
}
TOOL = {"type": "function", "name": "read", "parameters": SCHEMA}
ALLOWED = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "read"}]}
ANSWER = answer_with(call_of("a"), call_of("b", 2))
REQUESTS = [
    {},
    {"tools": [TOOL], "tool_choice": ALLOWED, "reasoning": {"effort": "max"}},
    {"tools": [TOOL], "tool_choice": {"type": "function", "name": "read"}, "max_output_tokens": 90},
    {"text": {"format": {"type": "json_object"}}, "max_output_tokens": 3},
    {"text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"]},
]


def check_items(items):
    """The schema lets an item lack a field, but not have it null."""
    for item in items:
        assert None not in item.values()
        assert all(None not in part.values() for part in item.get("content", ()))


@pytest.mark.parametrize("fields", REQUESTS)
def test_responses_are_valid_by_the_schema_and_by_the_sdk(http, router, openai_sdk, fields):
    router.script, body = says(ANSWER, step=7), bodies()[RESPONSES] | fields
    whole = http.post(RESPONSES, json=body).json()
    spec.ResponseResource.model_validate(whole)
    check_items(whole["output"])
    for event in events_of(http.post(RESPONSES, json=body | {"stream": True})):
        # The one event that the schema and OpenAI's SDK name differently.
        kind = event["type"].replace("reasoning_text", "reasoning")
        EVENTS[kind].model_validate(event | {"type": kind})
        check_items([event[name] for name in ("item", "part") if name in event])
    assert event["response"]["status"] == whole["status"]
    assert openai_sdk.responses.create(**body).status == whole["status"]
    assert list(openai_sdk.responses.create(**body, stream=True))[-1].type == event["type"]


def test_a_json_schema_format_is_echoed_as_the_sdk_reads_it(openai_sdk):
    wanted = {"type": "json_schema", "name": "n", "schema": SCHEMA}
    echoed = openai_sdk.responses.create(
        model="k3", input="hi", text={"format": wanted}
    ).text.format
    assert (echoed.schema_, echoed.strict) == (SCHEMA, False)


def test_a_failed_response_is_valid(http, router):
    router.script = says("some", delay=1.5, error=Error(code=Error.UNAVAILABLE, message="lost"))
    *_, last = events_of(http.post(RESPONSES, json=bodies(stream=True)[RESPONSES]))
    assert spec.ResponseFailedStreamingEvent.model_validate(last).response.error.message == "lost"


def test_message_start_has_the_true_count_after_a_heartbeat(router, anthropic_sdk):
    router.script = says("late∎", delay=1.5)
    start, *_ = anthropic_sdk.messages.create(**bodies(stream=True)[MESSAGES])
    assert start.message.usage.input_tokens == len(router.requests[0].packed_token_ids) // 4


def test_both_sdks_list_and_find_the_model(openai_sdk, anthropic_sdk):
    for sdk in (openai_sdk, anthropic_sdk):
        assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("k3").id] == ["k3"]
    with pytest.raises(openai.NotFoundError, match="other/name"):
        openai_sdk.models.retrieve("other/name")


def test_input_tokens_counts_what_a_response_would_use(openai_sdk, router):
    fields = {"model": "k3", "input": "héllo", "instructions": "Be brief.", "tools": [TOOL]}
    counted = openai_sdk.responses.input_tokens.count(**fields)
    assert router.requests == []
    assert counted.input_tokens == openai_sdk.responses.create(**fields).usage.input_tokens
    over = openai_sdk.responses.input_tokens.count(model="k3", input="x" * 140_000)
    assert over.input_tokens > 140_000
