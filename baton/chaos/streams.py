"""One streamed completion, read to its end, and its comparison with another."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from cluster_api.logprobs import TokenLogprobs, compare_logprobs

HUNG = "hung"


@dataclass
class RecordedStream:
    """Another thread may watch it fill."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[dict[str, float]] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    """Of each event with tokens."""
    headers: dict[str, str] = field(default_factory=dict)
    finish: str = ""
    error: str = ""
    is_abandoned: bool = False

    @property
    def longest_pause_seconds(self) -> float:
        return max((b - a for a, b in zip(self.times, self.times[1:], strict=False)), default=0.0)

    def read(
        self, http: httpx.Client, body: dict[str, Any], route: str = "auto"
    ) -> "RecordedStream":
        """Set `is_abandoned` to hang up at the next event."""
        wanted = {"stream": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        options: dict[str, Any] = {"json": body | wanted, "headers": {"x-baton-route": route}}
        started = time.monotonic()
        try:
            with http.stream("POST", "/v1/completions", **options) as response:
                self.headers = dict(response.headers)
                if not response.is_success:
                    self.error = f"{response.status_code} {response.read().decode()[:300]}"
                    return self
                for line in response.iter_lines():
                    if line.startswith("data: {"):
                        self._take(json.loads(line.removeprefix("data: ")))
                    if self.is_abandoned:
                        return self
                    # Heartbeats would keep the read from ever timing out.
                    silence = time.monotonic() - (self.times[-1] if self.times else started)
                    if silence > (http.timeout.read or silence):
                        raise httpx.ReadTimeout(HUNG)
        except httpx.HTTPError as error:
            self.error = HUNG if isinstance(error, httpx.TimeoutException) else repr(error)
        if not (self.finish or self.error):
            self.error = "the stream stopped without an ending"
        return self

    def _take(self, event: dict[str, Any]) -> None:
        if "error" in event:
            self.error = str(event["error"].get("message"))
        for choice in event.get("choices") or ():
            if choice.get("token_ids"):
                self.times.append(time.monotonic())
                self.logprobs += choice["logprobs"]["token_logprobs"]
                self.alternatives += choice["logprobs"]["top_logprobs"]
                self.tokens += choice["token_ids"]
            self.finish = choice.get("finish_reason") or self.finish


def find_difference(
    expected: RecordedStream, actual: RecordedStream, tolerance: float, is_greedy: bool
) -> str:
    """Empty if there is none. Greedy answers may part where two tokens tie within `tolerance`."""
    pairs = list(zip(expected.tokens, actual.tokens, strict=False))
    step = next((index for index, (want, got) in enumerate(pairs) if want != got), len(pairs))
    error = compare_logprobs(_chosen(expected, step), _chosen(actual, step)).max_error
    if error > tolerance:
        return f"a logprob of the first {step} tokens is off by {error:.2g}"
    if step < len(pairs):
        # These streams list too few alternatives to ask that each side lists the other's choice.
        want, got = pairs[step]
        rival = expected.alternatives[step].get(f"token_id:{got}", float("-inf"))
        is_tie = is_greedy and abs(expected.logprobs[step] - rival) <= tolerance
        return "" if is_tie else f"token {step} is {got}, not {want}"
    ending, wanted = (len(actual.tokens), actual.finish), (len(expected.tokens), expected.finish)
    is_cut_short = actual.is_abandoned or actual.error
    return "" if is_cut_short or ending == wanted else f"it ended as {ending}, not {wanted}"


def _chosen(stream: RecordedStream, count: int) -> list[TokenLogprobs]:
    pairs = zip(stream.tokens[:count], stream.logprobs, strict=False)
    return [TokenLogprobs(token, {token: logprob}) for token, logprob in pairs]
