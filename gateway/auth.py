"""Keys on HTTP. A route asks for one with `dependencies=[ANY_KEY]` or `[ADMIN_KEY]`."""

from fastapi import Depends, FastAPI, Request, Response

from cluster_api.access import Access, Caller, read_key
from cluster_api.config import Config
from cluster_api.usage import start_counting
from gateway.errors import ApiError


def guard_app(app: FastAPI, config: Config) -> None:
    """Makes the checks below work in `app`, and answers any ApiError in its API's shape."""
    app.state.access = Access(config.security)
    start_counting(config.security.all_tenants)

    @app.exception_handler(ApiError)
    async def answer(request: Request, error: ApiError) -> Response:
        return error.response(request.url.path)


def reload_keys(app: FastAPI, config: Config) -> None:
    app.state.access.set_keys(config.security)
    start_counting(config.security.all_tenants)


def visible_metrics(request: Request, metrics: bytes) -> bytes:
    access: Access = request.app.state.access
    key = read_key(request.headers.get("authorization"), request.headers.get("x-api-key"))
    return access.visible_metrics(metrics, key)


async def identify(request: Request) -> Caller:
    access: Access = request.app.state.access
    headers = request.headers
    # Claude Code can send both headers, of which only one is meant for this server.
    caller = access.identify(read_key(headers.get("authorization"), headers.get("x-api-key")))
    caller = caller or access.identify(read_key(None, headers.get("x-api-key")))
    if caller is None:
        raise ApiError(401, "send a valid API key, as `Authorization: Bearer KEY` or `x-api-key`")
    request.state.caller = caller  # for its log line
    return caller


async def _require_admin(request: Request) -> None:
    if not (await identify(request)).is_admin:
        raise ApiError(403, "this call needs the admin key (security.admin_key)")
    # Without keys, a web page in the operator's browser could otherwise post to loopback.
    if request.method != "GET" and request.headers.get("sec-fetch-site") == "cross-site":
        raise ApiError(403, "another site's page may not make admin calls")


ANY_KEY = Depends(identify)
ADMIN_KEY = Depends(_require_admin)
