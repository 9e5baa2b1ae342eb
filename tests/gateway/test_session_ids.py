"""The names that clients give their sessions."""

import pytest

from gateway.sessions import read_session_id
from tests.support.agents import bodies

NAMED = read_session_id({"x-baton-session": "name"}, {})


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"x-claude-code-session-id": "name", "x-claude-code-agent-id": "helper"}, {}),
        ({"session-id": "name"}, {"prompt_cache_key": "other"}),
        ({"session_id": "name"}, {}),
        ({"session-id": ""}, {"prompt_cache_key": "name"}),
    ],
)
def test_each_clients_way_gives_the_same_digest(headers, body):
    assert read_session_id(headers, body) == NAMED
    assert NAMED not in ("name", read_session_id({}, {"prompt_cache_key": "other"}))


@pytest.mark.parametrize("given", [None, "", 7, ["name"]])
def test_what_is_no_name_leaves_the_session_to_its_prefix(given):
    assert read_session_id({}, {"prompt_cache_key": given}) == ""


def test_the_router_gets_the_id_from_every_api(http, router):
    for path, body in bodies().items():
        http.post(path, json=body, headers={"X-Claude-Code-Session-Id": "name"}).raise_for_status()
        assert router.requests[-1].session_id == NAMED
        http.post(path, json=body | {"prompt_cache_key": "name"}).raise_for_status()
        assert router.requests[-1].session_id == NAMED
        http.post(path, json=body).raise_for_status()
        assert router.requests[-1].session_id == ""
