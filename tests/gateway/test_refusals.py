"""Bad requests and keys, over a scripted router."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.agents import SCHEMA, bodies, events_of
from tests.support.scripted_router import says, text_of

COMPLETIONS, CHAT, RESPONSES, MESSAGES = PATHS = list(bodies())
BAD_SCHEMA = {"type": "banana"}
BAD_FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": BAD_SCHEMA}}
USER = {"role": "user", "content": "hi"}


def with_fields(path, **fields):
    return path, json.dumps({**bodies()[path], **fields})


def with_part(part):
    return with_fields(CHAT, messages=[{"role": "user", "content": [part]}])


CASES = [
    *((path, '{"model": "k3",', 400, "not valid JSON") for path in PATHS),
    *((path, "[" * 100_000, 400, "nesting") for path in PATHS),
    *((*with_fields(path, pad="x" * (1 << 20)), 413, "too large") for path in PATHS),
    *((*with_fields(path, model="gpt-9"), 404, "gpt-9") for path in PATHS),
    *((*with_fields(path, kv_transfer_params={}), 400, "kv_transfer_params") for path in PATHS),
    (CHAT, '{"a":' * 65 + "1" + "}" * 65, 400, "nesting"),
    (CHAT, "[]", 400, "JSON object"),
    (CHAT, b'{"a": "\xff"}', 400, "not valid JSON"),
    (*with_fields(COMPLETIONS, prompt=[1, 320]), 400, "out of vocabulary"),
    (*with_fields(COMPLETIONS, prompt=[1, 1 << 40], stream=True), 400, "out of vocabulary"),
    (*with_fields(COMPLETIONS, prompt=["a", "b", "c"], n=3), 400, "limits.choices"),
    ("/detokenize", '{"tokens": [999]}', 400, "out of vocabulary"),
    (*with_fields(CHAT, response_format=BAD_FORMAT, stream=True), 400, "invalid JSON schema"),
    (*with_fields(CHAT, structured_outputs={"regex": "("}, stream=True), 400, "regex"),
    (
        *with_fields(MESSAGES, tools=[{"name": "f", "input_schema": BAD_SCHEMA, "strict": True}]),
        400,
        "tool 'f'",
    ),
    (*with_fields(CHAT, n=9), 400, "limits.choices"),
    (*with_fields(CHAT, messages=[USER] * 201), 400, "limits.messages"),
    (*with_fields(MESSAGES, tools=[{"name": "f", "input_schema": {}}] * 21), 400, "limits.tools"),
    (*with_fields(CHAT, messages=[{"role": "narrator", "content": "x"}]), 400, "role"),
    (*with_fields(CHAT, temperature="warm"), 400, "temperature"),
    (*with_fields(CHAT, thinking=True), 400, "thinking"),
    (*with_part({"type": "input_audio"}), 400, "input_audio"),
    (*with_fields(MESSAGES, tool_choice={"type": "any"}), 400, "tool_choice"),
    (*with_fields(RESPONSES, previous_response_id="resp_1"), 400, "not stored"),
    (*with_fields(RESPONSES, store=True), 400, "not stored"),
    (MESSAGES, json.dumps(bodies("x" * 140_000)[MESSAGES]), 400, "prompt is too long"),
]


def test_bad_requests_get_a_4xx_that_names_the_cause_while_a_stream_goes_on(http, router):
    router.script, wrong = says("x" * 20 + "∎", step=1, pause=0.05), []
    with http.stream(
        "POST", COMPLETIONS, json=bodies(stream=True, max_tokens=99)[COMPLETIONS]
    ) as live:
        for path, body, status, cause in CASES:
            response = http.post(path, content=body, headers={"content-type": "application/json"})
            answer = response.json()
            if response.status_code != status or cause not in answer["error"]["message"]:
                wrong.append((path, cause, response.status_code, answer))
            assert (answer.get("type") == "error") == (path == MESSAGES)
        assert "".join(event["choices"][0]["text"] for event in events_of(live)) == "x" * 20
    assert wrong == []
    assert len(router.requests) == 1


def test_a_body_without_a_length_is_held_to_the_limit(http):
    chunks = (b" " * 65536 for _ in range(20))
    response = http.post(CHAT, content=chunks, headers={"content-type": "application/json"})
    assert response.status_code == 413


def test_half_an_emoji_does_not_end_a_session(http, router):
    body = json.dumps(bodies("\ud83d \\ud83d 😀")[CHAT])
    assert http.post(CHAT, content=body, headers={"content-type": "application/json"}).is_success
    assert "\ufffd \\ud83d 😀" in text_of(router.requests[0])


@pytest.mark.parametrize(
    "path", ["/docs", "/openapi.json", "/invocations", "/reset_prefix_cache", "/v1/embeddings"]
)
def test_vllms_other_routes_do_not_exist(http, path):
    assert http.post(path, json={}).status_code == http.get(path).status_code == 404


def test_only_probes_and_metrics_are_open(http):
    wrong = {"authorization": "Bearer wrong"}
    for path in (*PATHS, "/tokenize", "/detokenize", "/v1/messages/count_tokens"):
        assert http.post(path, json={}, headers=wrong).json()["error"]["type"] == (
            "authentication_error"
        )
    paths = ("/v1/models", "/v1/cluster", "/health", "/ready", "/metrics")
    assert [http.get(path, headers=wrong).status_code for path in paths] == [401] * 2 + [200] * 3


def test_a_key_sets_the_tenant_its_priority_and_its_rate(http, router):
    def post(key, **fields):
        return http.post(
            CHAT, json=bodies(**fields)[CHAT], headers={"authorization": f"Bearer {key}"}
        )

    assert post("other-key", priority=-100).is_success and post("limited-key").is_success
    assert [(r.tenant, r.priority) for r in router.requests] == [("other", 7), ("limited", 0)]
    refused = post("limited-key")
    assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 1


def test_prompts_are_not_logged(http):
    secret = "a-secret-in-the-prompt"
    part = {"type": "text", "text": 1, "note": secret}
    for body in (
        bodies(secret),
        bodies(secret, model="x"),
        bodies(secret, temperature=-1, stream=True),
    ):
        for path in PATHS:
            http.post(path, json=body[path])
    assert http.post(CHAT, json={"messages": [{"role": "user", "content": [part]}]}).is_error
    assert secret not in http.child.log.read_text()


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"path": "a"}'}}
SAMPLING = {"stream": False, "temperature": 1, "top_p": 1, "top_k": 5, "seed": 1, "priority": 0}
GRAMMAR = {"structured_outputs": {"choice": ["a"]}, "logit_bias": {"97": 1}, "cache_salt": "s"}
RICH = {
    COMPLETIONS: {"prompt": [1, 2], "n": 1, "stop": ["x"], "max_tokens": 9, **GRAMMAR},
    CHAT: {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "s"}]},
            {"role": "assistant", "content": "a", "reasoning": "r", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "t"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
        "thinking": {"type": "enabled", "effort": "low"},
        "chat_template_kwargs": {"thinking": True},
        "max_tokens": 9,
        "n": 2,
    },
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "u"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "r"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "t"},
            {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "i"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        "tool_choice": "required",
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_object"}},
        "max_output_tokens": 9,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "c",
                        "content": [{"type": "text", "text": "t"}],
                    }
                ],
            },
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "adaptive"},
        "stop_sequences": ["x"],
        "max_tokens": 9,
    },
}
WORDS = ["", "type", "text", "image_url", "image", "role", "user", "tool", "none", "$ref", "\0"]
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 2, 1 << 31, 1 << 63, 0.5, 1e300, *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2)
    ),
    max_leaves=3,
)


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@pytest.mark.parametrize("path", PATHS)
def test_no_generated_request_gets_a_500(http, path):
    whole = json.dumps({"model": "k3", **SAMPLING, **RICH[path]})
    assert http.post(path, json=json.loads(whole)).is_success

    @settings(
        derandomize=True,
        deadline=None,
        max_examples=200,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        body = {**json.loads(whole), "stream": data.draw(st.booleans())}
        for _ in range(data.draw(st.integers(1, 2))):
            places = list(places_in(body))
            holder, key = places[data.draw(st.integers(0, len(places) - 1))]
            if data.draw(st.integers(0, 4)):
                holder[key] = data.draw(VALUES)
            else:
                del holder[key]
        response = http.post(path, json=body)
        assert response.status_code < 500 and "server_error" not in response.text, body

    check()
    assert http.get("/health").is_success
