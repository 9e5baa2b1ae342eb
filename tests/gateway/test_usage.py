"""A tenant is charged what it was told, over a scripted router."""

import json

import httpx
import pytest

from cluster_api.proto.generation_pb2 import Error
from tests.support.agents import bodies, events_of
from tests.support.cluster import wait_for
from tests.support.scripted_router import says
from tests.support.usage import logged, tenant_tokens

TEXT = "hmm⟦think⟩⟨response⟩hello there∎"


@pytest.fixture
def charged(http):
    """Since the test began: input, cached and output tokens."""
    before = tenant_tokens(http, "default")
    return lambda: [b - a for a, b in zip(before, tenant_tokens(http, "default"), strict=True)]


def told(usage):
    if "prompt_tokens" in usage:
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return [usage["prompt_tokens"], cached, usage["completion_tokens"]]
    if "input_tokens_details" in usage:
        cached = usage["input_tokens_details"]["cached_tokens"]
        return [usage["input_tokens"], cached, usage["output_tokens"]]
    cached = usage["cache_read_input_tokens"]
    num_input = usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0)
    return [num_input, cached, usage["output_tokens"]]


def ask(http, path, body):
    """The usage that the client is told, and the request's log line."""
    if body.get("stream") and "completions" in path:
        body = {**body, "stream_options": {"include_usage": True}}
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    parts = list(events_of(response)) if body.get("stream") else [response.json()]
    usages = [p.get("response", p).get("usage") for p in parts if isinstance(p, dict)]
    line = wait_for(lambda: logged(http.child.log, response.headers["x-request-id"]))
    return told([usage for usage in usages if usage][-1]), line


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", list(bodies()))
def test_metric_and_log_line_equal_the_answers_usage(http, router, charged, path, stream):
    router.script = says(TEXT, step=1)
    usage, line = ask(http, path, bodies(stream=stream)[path])
    assert min(usage) > 0 and charged() == usage
    assert [int(line[f"{kind}_tokens"]) for kind in ("input", "cached", "output")] == usage
    assert line["tenant"] == "default"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "fields",
    [{"n": 3}, {"stop": "ll"}, {"prompt": ["one", "another"]}, {"prompt": ["a b", "c"], "n": 2}],
    ids=json.dumps,
)
def test_choices_batches_and_stop_strings_count_as_told(http, router, charged, fields, stream):
    router.script = says("hello there∎", step=4)
    body = {"prompt": "Hello", "stream": stream, **fields}
    assert ask(http, "/v1/completions", body)[0] == charged()


def test_a_client_that_hangs_up_pays_for_what_it_got(http, router, charged):
    router.script = says("abc" * 5, step=3, pause=600)
    with http.stream("POST", "/v1/completions", json={"prompt": [1, 2], "stream": True}) as reply:
        assert next(events_of(reply))["choices"][0]["text"] == "abc"
    assert wait_for(lambda: charged()[2]) and charged() == [2, 1, 3]


def test_a_whole_answer_that_is_abandoned_costs_what_was_generated(http, router, charged):
    router.script = says("abc" * 5, step=3, pause=600)
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/completions", json={"prompt": [1, 2]}, timeout=2)
    assert wait_for(lambda: charged()[2]) and charged() == [2, 1, 3]


def test_a_refusal_costs_nothing(http, router, charged):
    router.script = says("", error=Error(code=Error.OVERLOADED))
    response = http.post("/v1/completions", json={"prompt": [1, 2]})
    line = wait_for(lambda: logged(http.child.log, response.headers["x-request-id"]))
    assert (line["status"], charged()) == ("429", [0, 0, 0])


def test_only_the_admin_key_sees_tenants(http):
    for key in ("key", "wrong"):
        response = http.get("/metrics", headers={"authorization": f"Bearer {key}"})
        assert response.status_code == 200 and "baton_tenant" not in response.text
    assert len(tenant_tokens(http, "other")) == 3


def test_a_tenant_over_its_tokens_is_told_how_long_to_wait(http, router):
    router.script, key = says("abcdefghi∎"), {"authorization": "Bearer frugal-key"}
    body = {"prompt": [7] * 81}
    assert http.post("/v1/completions", json=body, headers=key).status_code == 200
    refused = http.post("/v1/completions", json=body, headers=key)
    # 80 computed and 10 answered, of 60 a minute.
    assert refused.status_code == 429 and 20 < int(refused.headers["retry-after"]) <= 31
    assert http.post("/v1/completions", json=body).status_code == 200


def test_the_root_leads_to_the_dashboard(http):
    assert http.get("/", follow_redirects=True).url.path == "/dashboard"
