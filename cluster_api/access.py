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
from cluster_api.rate_limits import RateLimits
from cluster_api.usage import RequestUsage, without_tenants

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


class Access:
    """Owns one process's keys, and each tenant's rate limits. Only its event loop calls it."""

    def __init__(self, security: SecurityConfig) -> None:
        self._limits: dict[str, RateLimits] = {}
        self.set_keys(security)

    def set_keys(self, security: SecurityConfig) -> None:
        """For the calls that start from now on. Those under way keep their caller."""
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
        self._limits = {name: self._limits.get(name) or RateLimits() for name in tenants}
        for name, tenant in tenants.items():
            self._limits[name].set_rates(tenant)
        self._has_admin_key = security.admin_key is not None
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
        limits = self._limits.get(caller.tenant)
        return limits.take_turn(now) if limits else 0.0

    def open_usage(self, caller: Caller) -> RequestUsage:
        return RequestUsage(self._limits.get(caller.tenant))

    def visible_metrics(self, metrics: bytes, key: str) -> bytes:
        """Tenants' names and counts are for the admin key, if there is one. From any thread."""
        caller = self.identify(key)
        if self._has_admin_key and not (caller and caller.is_admin):
            return without_tenants(metrics)
        return metrics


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
