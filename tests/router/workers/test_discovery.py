import asyncio

import pytest

from cluster_api.config import load_config
from cluster_api.errors import UserError
from router.workers.discovery import discover
from router.workers.discovery.slices import worker_addresses


def one_slice(*endpoints, ports=(("grpc-0", 8100),), family="IPv4"):
    return {
        "addressType": family,
        "endpoints": list(endpoints) or None,
        "ports": [{"name": name, "port": port} for name, port in ports] or None,
    }


def pod(host, name=None, **conditions):
    return {"addresses": [host], "conditions": conditions, "targetRef": name and {"name": name}}


@pytest.mark.parametrize(
    ("slices", "expected"),
    [
        ([one_slice(ports=())], set()),
        ([one_slice(pod("10.0.0.1"))], {"10.0.0.1:8100"}),
        ([one_slice(pod("10.0.0.1", ready=False))], set()),
        ([one_slice(pod("10.0.0.1", ready=False, terminating=True))], {"10.0.0.1:8100"}),
        ([one_slice(pod("10.0.0.1"), ports=[("", 7)])], {"10.0.0.1:7"}),
        (
            [one_slice(pod("10.0.0.1"), ports=[("grpc-0", 1), ("metrics-0", 2), ("grpc-1", 3)])],
            {"10.0.0.1:1", "10.0.0.1:3"},
        ),
        (
            [
                one_slice(pod("fd00::1", "a"), pod("fd00::2", "b"), family="IPv6"),
                one_slice(pod("10.0.0.1", "a")),
            ],
            {"10.0.0.1:8100", "[fd00::2]:8100"},
        ),
    ],
)
def test_each_rank_of_each_wanted_pod_has_one_address(slices, expected):
    assert worker_addresses(slices) == expected


async def test_a_file_adds_to_the_configured_workers_and_a_bad_one_changes_nothing(
    tmp_path, caplog
):
    path, calls = tmp_path / "workers", asyncio.Queue()
    path.write_text("# decode\r\nb:2\r\n\r\nc:3  # new\n")
    config = load_config(None, {"router.workers": ["a:1"], "discovery.file": str(path)}, {})

    def replace(text):
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(path)

    async with asyncio.timeout(30), discover(config, calls.put_nowait):
        assert await calls.get() == ["a:1"]
        assert await calls.get() == ["a:1", "b:2", "c:3"]
        replace("b:2\nno port\n")
        while "line 2 is not HOST:PORT" not in caplog.text:
            await asyncio.sleep(0.02)
        replace("c:3\n")
        assert await calls.get() == ["a:1", "c:3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "service account"), ("", "No such file"), ("token: hunter2: [", "not a valid")],
)
async def test_missing_credentials_get_one_line(tmp_path, monkeypatch, text, message):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    path = tmp_path / "kubeconfig"
    if text:
        path.write_text(text)
    settings = {"services": ["workers"], "kubeconfig": None if text is None else str(path)}
    with pytest.raises(UserError, match=message) as caught:
        async with discover(load_config(None, {"discovery": settings}, {}), print):
            pass
    assert "hunter2" not in str(caught.value)
