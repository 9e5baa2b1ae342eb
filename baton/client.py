"""Talking to a running cluster's gateway."""

import ssl
from pathlib import Path
from typing import Any

import httpx

from cluster_api.config import Config
from cluster_api.errors import UserError


class GatewayClient:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        timeout_seconds: float = 600,
        ca_file: Path | None = None,
        server_name: str | None = None,
    ) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._extensions = {"sni_hostname": server_name} if server_name else {}
        self._http = httpx.Client(
            headers=headers,
            timeout=timeout_seconds,
            trust_env=False,
            verify=_trusting(ca_file) if ca_file else True,
        )

    @classmethod
    def of_launcher(cls, config: Config, url: str) -> "GatewayClient":
        """For polling a gateway that this process started with `config`."""
        secret, tls = config.security.cluster_secret, config.security.tls
        client = cls(url, secret.get_secret_value() if secret else None, timeout_seconds=2)
        if tls.http:
            trust = _trusting(Path(tls.ca_file or tls.cert_file or ""))
            trust.check_hostname = False  # it is dialled by address
            headers = client._http.headers
            client._http = httpx.Client(headers=headers, timeout=2, trust_env=False, verify=trust)
        return client

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Raises UserError unless it succeeds."""
        try:
            response = self._http.request(
                method, self.url + path, extensions=self._extensions, **options
            )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"no answer from {self.url}: {error or type(error).__name__}") from None
        if not response.is_success:
            raise UserError(f"{path} answered {response.status_code}: {_problem(response)}")
        return response

    def cluster(self) -> dict[str, Any]:
        return self._get_object("/v1/cluster")

    def activity(self) -> dict[str, Any]:
        return self._get_object("/v1/activity")

    def model(self) -> dict[str, Any]:
        return dict(self._get_object("/v1/models")["data"][0])

    def _get_object(self, path: str) -> dict[str, Any]:
        try:
            return dict(self.send("GET", path).json())
        except (ValueError, TypeError):
            raise UserError(f"{self.url} is not a Baton gateway") from None


def _problem(response: httpx.Response) -> str:
    if response.status_code == 401:
        return "the gateway wants a valid key: see this command's --help for its flag and variable"
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.text[:300]


def _trusting(ca_file: Path) -> ssl.SSLContext:
    try:
        trust = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UserError(f"cannot load certificates from {ca_file}: {error.strerror}") from None
    trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return trust
