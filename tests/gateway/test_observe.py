import httpx
import pytest
from prometheus_client import REGISTRY
from starlette.responses import JSONResponse

from cluster_api.tracing import TRACEPARENT
from gateway.observe import ObserveMiddleware


async def echo(scope, receive, send):
    if scope["path"] == "/broken":
        raise RuntimeError("a bug")
    seen = {name.decode(): value.decode() for name, value in scope["headers"]}
    await JSONResponse({**seen, "context": TRACEPARENT.get()}, 201)(scope, receive, send)


async def post(path="/known", **headers):
    transport = httpx.ASGITransport(ObserveMiddleware(echo, {"/known", "/broken"}))
    async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as client:
        return await client.post(path, headers={k.replace("_", "-"): v for k, v in headers.items()})


def responses(route, status):
    labels = {"route": route, "status": status}
    return REGISTRY.get_sample_value("baton_gateway_responses_total", labels) or 0


async def test_the_clients_id_and_trace_are_taken_over():
    parent = f"00-{'ab' * 16}-{'cd' * 8}-01"
    response = await post(x_request_id="job:7", traceparent=parent)
    assert response.headers["x-request-id"] == response.json()["x-request-id"] == "job:7"
    assert response.json()["context"] == parent
    assert "traceparent" not in response.json()


@pytest.mark.parametrize("given", [b"", b"a b", b"<b>", b"x" * 129, "é".encode(), b"a\n"])
async def test_an_unfit_id_is_replaced(given):
    response = await post(x_request_id=given)
    assert response.headers["x-request-id"] == response.json()["x-request-id"]
    assert len(bytes.fromhex(response.headers["x-request-id"])) == 8


async def test_unknown_paths_share_one_label():
    before = responses("other", "201")
    for path in ("/a", "/b"):
        await post(path)
    assert (responses("other", "201") - before, responses("/a", "201")) == (2, 0)


async def test_an_exception_counts_as_a_500():
    with pytest.raises(RuntimeError):
        await post("/broken")
    assert responses("/broken", "500") == 1
