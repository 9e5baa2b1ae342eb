import json
from contextlib import contextmanager

import anthropic
import openai
import pytest

from tests.support.agents import make_agent
from tests.support.cluster import HOST, free_port
from tests.support.groups import for_group
from tests.support.scripted_router import ScriptedRouter, gateway_over, says

SETTINGS = {
    "model": "k3-mini-vision",
    "served_model_name": "k3",
    "gateway": {
        "heartbeat_seconds": 1,
        "stall_seconds": 3,
        "image_domains": ["localhost"],
        "limits": {
            "body_bytes": 1 << 20,
            "messages": 200,
            "tools": 20,
            "images": 3,
            "image_bytes": 100_000,
            "choices": 8,
        },
    },
    "security": {
        "api_key": "key",
        "admin_key": "admin-key",
        "tenants": {
            "other": {"keys": ["other-key"], "priority": 7},
            "limited": {"keys": ["limited-key"], "requests_per_minute": 0.01, "burst": 1},
            "frugal": {"keys": ["frugal-key"], "tokens_per_minute": 60},
        },
    },
}
SDK_OPTIONS = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}


def pytest_collection_modifyitems(items):
    for item in items:
        if "scripted" in item.fixturenames:
            item.add_marker(pytest.mark.engine)


@contextmanager
def open_scripted(folder):
    gateway = SETTINGS["gateway"] | {"grpc_port": free_port()}
    (folder / "config.json").write_text(json.dumps(SETTINGS | {"gateway": gateway}))
    arguments, headers = [f"--config={folder / 'config.json'}"], {"authorization": "Bearer key"}
    with ScriptedRouter() as router, gateway_over(router, folder, *arguments, headers=headers) as c:
        c.text_address = f"{HOST}:{gateway['grpc_port']}"
        yield router, c


@pytest.fixture
def scripted(tmp_path_factory):
    return for_group(lambda: open_scripted(tmp_path_factory.mktemp("gateway")))


@pytest.fixture
def router(scripted):
    router = scripted[0]
    router.script, router.requests, router.cancelled = says("hmm⟦think⟩⟨response⟩hello∎"), [], []
    return router


@pytest.fixture
def http(scripted, router):
    return scripted[1]


@pytest.fixture
def openai_sdk(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", **SDK_OPTIONS) as client:
        yield client


@pytest.fixture
def anthropic_sdk(http):
    with anthropic.Anthropic(base_url=str(http.base_url), **SDK_OPTIONS) as client:
        yield client


@pytest.fixture(params=["chat", "responses", "messages"])
def api(request):
    return request.param


@pytest.fixture(params=["streamed", "whole"])
def agent(request, api, openai_sdk, anthropic_sdk):
    return make_agent(api, openai_sdk, anthropic_sdk, "k3", request.param == "streamed")
