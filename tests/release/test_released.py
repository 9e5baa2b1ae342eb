"""Everything in released.txt still works."""

import configparser
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from cluster_api.config import Config
from cluster_api.proto import generation_pb2 as pb
from cluster_api.tracing import TRACEPARENT
from gateway.app import build_app
from gateway.errors import ApiError
from gateway.frontend import ApiCall
from gateway.observe import ObserveMiddleware
from kv_transfer.kinds import ROWS, STATE
from kv_transfer.layout import Layout, Region, fingerprint
from tests.release import surface


def read_released():
    parser = configparser.ConfigParser(allow_no_value=True, delimiters=["\0"], interpolation=None)
    parser.optionxform = str
    parser.read(Path(__file__).with_name("released.txt"))
    return {section: list(parser[section]) for section in parser.sections()}


RELEASED = read_released()
PUBLIC, TAKEN = RELEASED["public Python names"], RELEASED["types that they take and return"]


def assert_kept(section, today):
    missing = sorted(set(RELEASED[section]) - set(today))
    assert not missing, f"released {section} that are gone or changed:\n" + "\n".join(missing)


@pytest.mark.parametrize("section", surface.FINDERS)
def test_nothing_released_is_gone(section):
    assert RELEASED[section]
    assert_kept(section, surface.FINDERS[section]())


def test_what_is_gone_is_named():
    with pytest.raises(AssertionError, match="GET /ready"):
        assert_kept("routes", set(surface.routes()) - {"GET /ready"})


def test_a_released_python_call_still_fits():
    today = set(surface.python_names(PUBLIC, TAKEN))
    released = set(RELEASED["Python signatures"])
    assert_kept("Python signatures", today | {f.replace("can omit", "requires") for f in today})
    added = [f for f in today - released if " requires " in f and f.split()[0] in released]
    assert not added, f"parameters that no released caller passes: {added}"


def test_the_docs_name_every_public_python_name():
    page = (surface.ROOT / "docs/compatibility.md").read_text()
    assert [name for name in PUBLIC + TAKEN if f"`{name}`" not in page] == []


class PlacedCall(ApiCall):
    async def run(self):
        context = self.context
        context.placement, context.reuse = pb.Placement(), pb.Reuse()
        context.ignored.add("user")
        return {"route": context.route, "trace": TRACEPARENT.get()}

    def dump(self, answer):
        return answer


class PlacingFrontend:
    def read_call(self, path, body, context, request_id):
        if body:
            raise ApiError(429, "busy", retry_after_seconds=1)
        return PlacedCall(context)

    async def abort(self, context):
        pass


async def test_released_headers_are_read_and_sent():
    app = build_app(Config(security={"api_key": "key"}), PlacingFrontend(), None)
    transport, trace_id = httpx.ASGITransport(ObserveMiddleware(app, ())), "ab" * 16
    async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as client:

        async def post(headers, body=None):
            return await client.post("/v1/completions", json=body or {}, headers=headers)

        sent = {"x-api-key": "key", "x-baton-route": "local", "x-request-id": "mine"}
        placed = await post({**sent, "traceparent": f"00-{trace_id}-{'cd' * 8}-01"})
        busy, refused = await post({"authorization": "Bearer key"}, {"a": 1}), await post({})
    was_read = {
        "x-api-key": placed.status_code == 200,
        "authorization": busy.status_code == 429,
        "x-baton-route": placed.json().get("route") == pb.ROUTE_LOCAL,
        "x-request-id": placed.headers["x-request-id"] == "mine",
        "traceparent": trace_id in placed.json().get("trace", ""),
    }
    assert_kept("request headers", [name for name, is_read in was_read.items() if is_read])
    assert_kept("response headers", [*placed.headers, *busy.headers, *refused.headers])


LAYOUT = Layout(
    (
        Region("layers.0.conv", STATE, "bfloat16", 96, 2304),
        Region("layers.0.recurrent", STATE, "float32", 96, 65536),
        Region("layers.3.mla", ROWS, "bfloat16", 1, 1152),
    )
)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("options", "speculation", "released"),
    [
        ({}, None, "333ac26dd210c2919af3f6652f0cf203"),
        (
            {"hf_overrides": {"a": 1}, "quantization": "mxfp4"},
            SimpleNamespace(draft_model_config=None, num_speculative_tokens=3),
            "2ba23ea0b00cbc2e36286499ae3d47c6",
        ),
    ],
)
def test_an_unchanged_engine_keeps_its_fingerprint(tmp_path, options, speculation, released):
    """Pool entries are stored under it, so another fingerprint would lose them all."""
    from kv_transfer.vllm_adapter.traits import engine_traits

    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(bytes(range(256)))
    model = {"hf_overrides": {}, "dtype": "torch.bfloat16", "quantization": None, **options}
    vllm_config = SimpleNamespace(
        model_config=SimpleNamespace(model=str(tmp_path), **model),
        speculative_config=speculation,
        load_config=SimpleNamespace(load_format="auto"),
        device_config=SimpleNamespace(device_type="cuda"),
    )
    traits = engine_traits(vllm_config, None) | LAYOUT.traits()
    assert fingerprint(traits) == released, traits
