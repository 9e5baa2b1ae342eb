"""vLLM's own app, handlers, renderer and parsers over a router: the gateway's baseline.

python -m benchmarks.stock_frontend MODEL PORT ROUTER
"""

import asyncio
import sys

import uvicorn
import uvloop
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.renderers import renderer_from_config
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.engine.async_llm import AsyncLLM

from baton.models import find_model
from cluster_api.config import Config
from gateway.context import CURRENT, RequestContext
from gateway.streams import TokenStreams
from gateway.vllm_adapter.convert import to_engine_output
from gateway.vllm_adapter.engine import supplying
from gateway.vllm_adapter.engine_client import RouterClient
from gateway.vllm_adapter.flags import frontend_config, parse_flags


class StepClient(RouterClient):
    async def add_request_async(self, request):
        CURRENT.set(RequestContext())
        await super().add_request_async(request)

    async def get_output_async(self):
        return await self._streams.steps.get()


class StepStreams(TokenStreams):
    """Hands on each message from the router as it comes, as vLLM's client does an engine's."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.steps: asyncio.Queue[EngineCoreOutputs] = asyncio.Queue()

    def _on_outputs(self, outputs):
        converted = [
            EngineCoreOutput(item[0], [item[1]])
            if isinstance(item, tuple)
            else to_engine_output(item, 2)
            for item in outputs
            if isinstance(item, tuple) or item.token_ids
        ]
        self.steps.put_nowait(EngineCoreOutputs(outputs=converted))


async def main(model: str, port: str, router: str, *flags: str) -> None:
    config = Config(model=model, gateway={"routers": [router]})
    args = parse_flags(config, [*find_model(model, with_weights=False).frontend_flags(), *flags])
    vllm_config = frontend_config(args)
    with supplying(StepClient(StepStreams(config)), renderer_from_config(vllm_config)):
        engine = AsyncLLM(vllm_config, None, log_stats=False, log_requests=False)
    app = build_app(args, ("generate",), vllm_config.model_config)
    await init_app_state(engine, app.state, args, ("generate",))
    settings = uvicorn.Config(app, port=int(port), access_log=False, timeout_graceful_shutdown=1)
    await uvicorn.Server(settings).serve()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
