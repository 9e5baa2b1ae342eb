"""Who is calling, what they may do, and how their requests are kept apart, on HTTP and gRPC."""

import ipaddress
import secrets
from dataclasses import dataclass
from hashlib import sha256

from pydantic import SecretStr

from cluster_api.config import Config
from cluster_api.config.security import SecurityConfig, Tenant
from cluster_api.errors import UserError
from cluster_api.proto.generation_pb2 import GenerateRequest

_PRIORITY_RANGE = 1 << 30


@dataclass(frozen=True)
class Caller:
    tenant: str = ""
    """Empty where no key is asked for."""
    priority: int = 0
    is_admin: bool = False
    is_component: bool = False

    def salt(self, given: str) -> str:
        """No tenant's name holds a NUL, so no choice of `given` reaches another tenant's salt."""
        return f"{self.tenant}\0{given}" if self.tenant or "\0" in given else given

    def stamp(self, request: GenerateRequest, priority: int) -> None:
        """Sets the request's tenant, salt and priority. A tenant can only ask for a later turn."""
        request.tenant, request.cache_salt = self.tenant, self.salt(request.cache_salt)
        earliest = 0 if self.tenant else -_PRIORITY_RANGE
        request.priority = self.priority + min(max(priority, earliest), _PRIORITY_RANGE)


class _Bucket:
    def __init__(self, per_minute: float, burst: int | None) -> None:
        self._per_second, self._burst = per_minute / 60, burst or max(1.0, per_minute)
        self._level, self._filled_at = float(self._burst), 0.0

    def take(self, now: float) -> float:
        self._level = min(self._burst, self._level + (now - self._filled_at) * self._per_second)
        self._filled_at = now
        if self._level < 1:
            return (1 - self._level) / self._per_second
        self._level -= 1
        return 0.0


class Access:
    def __init__(self, security: SecurityConfig) -> None:
        tenants: dict[str, Tenant] = security.all_tenants
        # By digest, so that the time a lookup takes says nothing of a key.
        self._callers = {
            _digest(key.get_secret_value()): Caller(name, tenant.priority)
            for name, tenant in tenants.items()
            for key in tenant.keys
        }
        for key, caller in (
            (security.admin_key, Caller("(admin)", is_admin=True)),
            (security.cluster_secret, Caller("(cluster)", is_admin=True, is_component=True)),
        ):
            if key:
                self._callers[_digest(key.get_secret_value())] = caller
        self._buckets = {
            name: _Bucket(tenant.requests_per_minute, tenant.burst)
            for name, tenant in tenants.items()
            if tenant.requests_per_minute
        }
        self._stranger = (
            None
            if tenants
            else Caller(is_admin=not security.admin_key, is_component=not security.cluster_secret)
        )
        self._needs_secret = security.cluster_secret is not None

    def identify(self, key: str) -> Caller | None:
        """None if keys are asked for and this is not one. Otherwise any key, or none, will do."""
        return self._callers.get(_digest(key), self._stranger)

    def is_component(self, key: str) -> bool:
        caller = self.identify(key)
        return not self._needs_secret or (caller is not None and caller.is_component)

    def take_turn(self, caller: Caller, now: float) -> float:
        """Counts one request and returns 0, or else the seconds until the tenant may send one."""
        bucket = self._buckets.get(caller.tenant)
        return bucket.take(now) if bucket else 0.0


def read_key(authorization: str | None, api_key: str | None = None) -> str:
    """From `Authorization: Bearer KEY`, or else from `x-api-key: KEY`."""
    scheme, _, key = (authorization or "").strip().partition(" ")
    return (key if scheme.lower() == "bearer" else api_key or "").strip()


def with_cluster_secret(config: Config) -> Config:
    """For a launcher that starts every component: makes up the secret if keys call for one."""
    security = config.security
    if security.cluster_secret or not (security.all_tenants or security.admin_key):
        return config
    secret = SecretStr(secrets.token_urlsafe(32))
    security = security.model_copy(update={"cluster_secret": secret})
    return config.model_copy(update={"security": security})


def check_exposure(config: Config, component: str) -> None:
    """Raises UserError if `component` would serve strangers, unless that was asked for."""
    security, is_exposed = config.security, not _is_loopback(config.host)
    if security.allow_unauthenticated:
        return
    if is_exposed and component in ("gateway", "router") and not security.all_tenants:
        missing = f"listening on {config.host} needs security.api_key or security.tenants"
    elif security.cluster_secret or component == "gateway":
        return
    elif is_exposed:
        missing = f"listening on {config.host} needs security.cluster_secret"
    elif component == "router" and security.all_tenants:
        missing = "a router with API keys needs security.cluster_secret, or anyone is a gateway"
    else:
        return
    raise UserError(f"{missing}; to go without, --set security.allow_unauthenticated=true")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()
