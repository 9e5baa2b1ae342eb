"""The page's files are open to all. What it shows names tenants, and needs the admin key."""

import asyncio
from importlib.resources import files
from pathlib import PurePath
from urllib.parse import urlsplit

import grpc
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from google.protobuf.json_format import MessageToDict

from cluster_api.proto.activity_pb2 import GetActivityRequest
from gateway.auth import ADMIN_KEY, ANY_KEY
from gateway.cluster_view import describe_cluster
from gateway.errors import ApiError
from gateway.relay import Relay

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    # With Trusted Types, the browser itself refuses to parse any string as markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def dashboard_routes(relay: Relay) -> APIRouter:
    routes = APIRouter()
    assets = {
        file.name: (file.read_bytes(), _TYPES[suffix])
        for file in files("gateway.dashboard").iterdir()
        if (suffix := PurePath(file.name).suffix) in _TYPES
    }

    @routes.get("/")
    async def root() -> Response:
        return RedirectResponse("/dashboard")

    @routes.get("/dashboard")
    async def page() -> Response:
        return await asset("index.html")

    @routes.get("/dashboard/{name}")
    async def asset(name: str) -> Response:
        if name not in assets:
            raise ApiError(404, "the dashboard has no such file")
        content, media_type = assets[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    @routes.get("/v1/activity", dependencies=[ADMIN_KEY])
    async def activity() -> Response:
        try:
            cluster, seen = await asyncio.gather(
                describe_cluster(relay), relay.stub.GetActivity(GetActivityRequest(), timeout=2)
            )
        except grpc.aio.AioRpcError:
            raise ApiError(503, "no router answers") from None
        body = MessageToDict(
            seen, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        return JSONResponse(cluster | body, headers={"cache-control": "no-store"})

    @routes.get("/v1/targets", dependencies=[ANY_KEY])
    async def targets(request: Request) -> Response:
        """For Prometheus's `http_sd_configs`, which keeps its last list while this fails."""
        cluster = await describe_cluster(relay)
        urls = [*cluster["metrics_urls"], *(each["metrics_url"] for each in cluster["routers"])]
        gateways = [each["address"] for each in cluster["gateways"]]
        if len(gateways) == 1:  # the address that was asked is known to reach it
            gateways = [request.url.netloc]
        return JSONResponse(
            [
                {"targets": gateways, "labels": {"__scheme__": request.url.scheme}},
                {"targets": list(dict.fromkeys(urlsplit(url).netloc for url in urls if url))},
            ]
        )

    return routes
