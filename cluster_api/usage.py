"""What each request costs its tenant. It is counted once, where the client is answered.

That is the gateway for HTTP, and the router's guard for gRPC. Neither sees a token twice, however
often the request moves.
"""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import Counter

from cluster_api.config.security import DEFAULT_TENANT
from cluster_api.proto.generation_pb2 import FINISH_ERROR, Output
from cluster_api.rate_limits import RateLimits

_TOKENS = Counter("baton_tenant_tokens", "Tokens that clients were told of", ["tenant", "kind"])
_KINDS = ("input", "cached", "output")
_TENANT_LINES = re.compile(rb"^(# \w+ )?baton_tenant_.*\n", re.MULTILINE)


def start_counting(tenants: Iterable[str]) -> None:
    """Each series starts at zero, or `increase()` would miss its first request."""
    for tenant in tenants:
        for kind in _KINDS:
            _TOKENS.labels(tenant, kind)


def without_tenants(metrics: bytes) -> bytes:
    """Prometheus's text format, less the series that name tenants."""
    return _TENANT_LINES.sub(b"", metrics)


@dataclass(slots=True)
class PromptUsage:
    """One prompt, with all of its choices. It spends the tenant's limit as the work is done."""

    num_input: int
    limits: RateLimits | None
    num_cached: int | None = None
    """Known from the first token."""
    num_generated: int = 0
    num_told: int | None = None
    """The output tokens that the answer accounts for, where an API may leave some out."""
    _num_spent_input: int = 0

    def observe(self, output: Output) -> None:
        if self.num_cached is None:
            if output.token_ids:
                self.num_cached = output.reuse.num_cached_tokens
                self._spend_input(self.num_input - self.num_cached)
            elif output.finish == FINISH_ERROR:
                self._spend_input(0)
            elif output.HasField("placement"):
                # Or a client could have prompts computed for nothing, by leaving early.
                self._spend_input(self.num_input - output.placement.num_predicted_cached_tokens)
        self.add_tokens(len(output.token_ids))

    def add_tokens(self, count: int) -> None:
        self.num_generated += count
        self._spend(count)

    def tell(self, num_cached: int, num_output: int) -> None:
        """For each piece of the answer that goes to the client."""
        if self.num_told is None:
            self.num_cached, self.num_told = num_cached, 0
        self.num_told += num_output

    def _spend_input(self, num_tokens: int) -> None:
        self._spend(num_tokens - self._num_spent_input)
        self._num_spent_input = num_tokens

    def _spend(self, num_tokens: int) -> None:
        if self.limits:
            self.limits.spend_tokens(num_tokens, time.monotonic())


class RequestUsage:
    """The prompts of one request. Only the event loop calls it, and `settle` once, at the end."""

    def __init__(self, limits: RateLimits | None = None) -> None:
        self._limits = limits
        self.prompts: dict[str, PromptUsage] = {}

    def open_prompt(self, prompt_id: str, num_tokens: int) -> PromptUsage:
        """The choices of one prompt give the same id, so that it counts once."""
        return self.prompts.setdefault(prompt_id, PromptUsage(num_tokens, self._limits))

    @property
    def num_cached(self) -> int:
        return sum(prompt.num_cached or 0 for prompt in self.prompts.values())

    def settle(self, tenant: str) -> dict[str, int]:
        """Adds to the tenant's counts, and returns the fields of a log line.

        A prompt that got no token costs nothing. A whole answer whose client left was told
        nothing, and costs what had been generated.
        """
        begun = [prompt for prompt in self.prompts.values() if prompt.num_generated]
        if not begun:
            return {}
        counts = (
            sum(prompt.num_input for prompt in begun),
            self.num_cached,
            sum(p.num_generated if p.num_told is None else p.num_told for p in begun),
        )
        for kind, count in zip(_KINDS, counts, strict=True):
            _TOKENS.labels(tenant or DEFAULT_TENANT, kind).inc(count)
        return {f"{kind}_tokens": count for kind, count in zip(_KINDS, counts, strict=True)}
