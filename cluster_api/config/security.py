from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from cluster_api.config.section import Section

DEFAULT_TENANT = "default"


def _fits_a_header(secret: SecretStr) -> SecretStr:
    # A key read from a file or a Kubernetes Secret often ends in a line break.
    text = secret.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable() and " " not in text):
        raise ValueError("must be printable ASCII without spaces, and not empty")
    return SecretStr(text)


Key = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class Tenant(Section):
    keys: Annotated[list[Key], Field(min_length=1)]
    """Any of these names the tenant. List two while you rotate one."""
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    """Lower runs first. A request's own `priority` is added to this if it is positive."""
    requests_per_minute: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """In each gateway and each router. Unset means no limit."""
    burst: Annotated[int, Field(ge=1)] | None = None
    """How many requests may come at once. By default, a minute's worth."""
    tokens_per_minute: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Input tokens that were not cached, and output tokens. In each gateway and each router."""


class TlsConfig(Section):
    cert_file: str | None = None
    """This process's certificate chain, in PEM. Setting it turns TLS on for gRPC."""
    key_file: str | None = None
    ca_file: str | None = None
    """The authority that signed the other components' certificates, if not `cert_file` itself."""
    server_name: str | None = None
    """The name that their certificates must carry, if not the address that is dialled."""
    http: bool = False
    """Whether the gateway serves HTTPS with the same certificate."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if any(self.model_dump().values()) and not (self.cert_file and self.key_file):
            raise ValueError("TLS needs both cert_file and key_file")
        return self


class SecurityConfig(Section):
    api_key: Key | None = None
    """Short for one tenant named `default` with this key."""
    tenants: dict[Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")], Tenant] = Field(
        default_factory=dict
    )
    """By name. Tenants never share cached state."""
    admin_key: Key | None = None
    """For calls that change the cluster, such as a drain."""
    cluster_secret: Key | None = None
    """What gateways show to routers, and routers to workers."""
    keys_path: Path | None = None
    """A watched folder with any of `api-key`, `admin-key`, `cluster-secret`, `tenants`."""
    allow_unauthenticated: bool = False
    """Listen beyond loopback without keys or a cluster secret."""
    tls: TlsConfig = TlsConfig()

    @property
    def all_tenants(self) -> dict[str, Tenant]:
        short = {DEFAULT_TENANT: Tenant(keys=[self.api_key])} if self.api_key else {}
        return {**short, **self.tenants}

    @model_validator(mode="after")
    def _keys_are_distinct(self) -> Self:
        if self.api_key and DEFAULT_TENANT in self.tenants:
            raise ValueError(f"api_key and tenants.{DEFAULT_TENANT} name the same tenant")
        keys = [key for tenant in self.all_tenants.values() for key in tenant.keys]
        keys += filter(None, (self.admin_key, self.cluster_secret))
        if len(set(keys)) < len(keys):
            raise ValueError("one key is given twice; each must name one tenant or role")
        return self
