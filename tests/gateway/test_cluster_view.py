import asyncio

import httpx
from fastapi import FastAPI

from cluster_api.config import Config
from gateway.auth import guard_app
from gateway.cluster_routes import cluster_routes
from gateway.relay import Relay
from tests.support.cluster import HOST, free_port
from tests.support.scripted_router import ScriptedRouter


async def test_every_router_is_a_target_and_one_that_dies_stays_one():
    async def states(*wanted):
        async with asyncio.timeout(20):
            while True:
                routers = (await http.get("/v1/cluster")).json().get("routers", ())
                if sorted(router["state"] for router in routers) == list(wanted):
                    return set((await http.get("/v1/targets")).json()[1]["targets"])
                await asyncio.sleep(0.05)

    with ScriptedRouter() as staying:
        with ScriptedRouter() as dying:
            live = [f"{HOST}:{router.port}" for router in (staying, dying)]
            config = Config(gateway={"routers": [*live, f"{HOST}:{free_port()}"]})
            relay, app = Relay(config, lambda outputs: None), FastAPI()
            guard_app(app, config)
            app.include_router(cluster_routes(relay))
            http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway")
            assert await states("ready", "ready", "unreachable") == set(live)
        assert await states("ready", "unreachable", "unreachable") == set(live)
        relay.close()
