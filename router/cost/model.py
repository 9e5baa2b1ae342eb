"""What engine steps and pulls cost in seconds, learnt from the timings that workers report."""

from collections.abc import Sequence
from typing import NamedTuple

from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.worker_pb2 import Hello, PullResult, Step
from router.cost.regression import OnlineRegression

_DEFAULT_STEP_TOKENS = 2048
# Full steps' worth of prompt. The first may compile kernels, and is not believed.
_MEASURED_STEPS = 3


class Speed(NamedTuple):
    """Seconds for each. A pair is one token attending to one earlier token."""

    step: float
    prefill_token: float
    prefill_pair: float
    decode: float
    decode_pair: float
    prefill_step: float = 0.0
    """What a step with any prompt in it adds: on a GPU, it runs outside the captured graphs."""

    @property
    def history_token(self) -> float:
        """A cached token, which attention expands again for every chunk that follows it."""
        return 0.0

    @property
    def rates(self) -> tuple[float, ...]:
        """In the order of `amounts_of`."""
        return *self, self.history_token

    def kernel_seconds(self, start: int, end: int, step_tokens: int) -> float:
        """The part of a prefill that occupies the device. The rest is the launch of its steps."""
        steps = -(-(end - start) // step_tokens)
        history = steps * (start + (steps - 1) * step_tokens / 2)
        per_token = self.prefill_token + self.prefill_pair * (start + end) / 2
        return (end - start) * per_token + history * self.history_token

    def prefill_seconds(self, start: int, end: int, step_tokens: int) -> float:
        if end - start == 1:
            return self.step + self.stream_seconds(1, end)
        launches = -(-(end - start) // step_tokens) * (self.step + self.prefill_step)
        return launches + self.kernel_seconds(start, end, step_tokens)

    def stream_seconds(self, num_streams: int, num_context_tokens: int) -> float:
        """What these streams add to each step."""
        return num_streams * self.decode + num_context_tokens * self.decode_pair


class SpeedWithHistory(Speed):
    """Its seventh rate is no part of the tuple, which programs unpack into six."""

    _history_token = 0.0

    @classmethod
    def of(cls, *rates: float) -> "SpeedWithHistory":
        speed = cls(*rates[:-1])
        speed._history_token = rates[-1]
        return speed

    @property
    def history_token(self) -> float:
        return self._history_token


class TransferCost(NamedTuple):
    """Seconds for each pull, and for each byte."""

    pull: float
    byte: float

    def seconds(self, num_bytes: int) -> float:
        return self.pull + self.byte * num_bytes


# From the host tier: half of PCIe 5's rate, since a reload is also checked and reported.
RELOAD = TransferCost(0.01, 4e-11)


def step_tokens_of(hello: Hello) -> int:
    return hello.max_step_tokens or _DEFAULT_STEP_TOKENS


def layout_of(hello: Hello) -> tuple[int, ...]:
    """Tensor, pipeline and context parallelism. Workers of one layout run and pull alike."""
    stages, shares = hello.pipeline_parallel_size, hello.decode_context_parallel_size
    return hello.tensor_parallel_size or 1, stages or 1, shares or 1


def count_ranks(hello: Hello) -> int:
    per_stage, num_stages, _ = layout_of(hello)
    return per_stage * num_stages


def amounts_of(step: Step) -> Sequence[int]:
    """In the order of `Speed.rates`."""
    tokens, pairs = step.num_prefill_tokens, step.num_prefill_pairs
    if not step.num_chunks:  # prompts' last tokens run as streams' tokens do
        return 1, 0, 0, step.num_decodes + tokens, step.num_decode_pairs + pairs, 0, 0
    return 1, tokens, pairs, step.num_decodes, step.num_decode_pairs, 1, step.num_history_tokens


def _guess(hello: Hello) -> tuple[Speed, TransferCost]:
    if hello.devices:
        # One rank of a 93-layer model on an H200, and a link between TCP and NVLink.
        speed = SpeedWithHistory.of(0.008, 2.5e-5, 3e-10, 2e-4, 5e-9, 0.15, 3e-7)
        return speed, TransferCost(0.01, 1e-10)
    # Operators size a step to the hardware, which makes its size a fair first guess of speed.
    token = (0.7 if hello.role == "prefill" else 0.25) / step_tokens_of(hello)
    speed = SpeedWithHistory.of(
        0.01, token, token / 30_000, 2 * token, token / 10_000, 0.005, token / 300
    )
    return speed, TransferCost(0.01, 1e-9 / count_ranks(hello))


class CostModel:
    """Owns the regressions of step, peer and pool times for one model and layout of ranks.

    Those workers' load trackers share it, on the router's event loop. Every rate stays positive.
    """

    def __init__(self, hello: Hello) -> None:
        self.speed, link = _guess(hello)
        self.peer = self.pool = link
        self._steps, self._peer, self._pool = (
            OnlineRegression(self.speed.rates),
            OnlineRegression(self.peer),
            OnlineRegression(self.pool),
        )
        self._num_tokens_to_time = _MEASURED_STEPS * step_tokens_of(hello)

    @property
    def is_measured(self) -> bool:
        """Whether it has timed enough prompt tokens to be more than a guess."""
        return self._num_tokens_to_time <= 0

    def observe_step(self, step: Step, now: float) -> float | None:
        """Returns how many times longer it took than is usual, if that is known."""
        amounts, seconds, rates = amounts_of(step), step.seconds, self._steps.rates
        is_known = self._steps.observe(amounts, seconds, now)
        self._num_tokens_to_time -= step.num_prefill_tokens
        if self._steps.rates is not rates:
            self.speed = SpeedWithHistory.of(*self._steps.rates)
        return seconds / self._steps.predict(amounts) if is_known else None

    def observe_pull(self, result: PullResult, now: float) -> None:
        if result.outcome == PullResult.PULLED:
            fit = self._pool if result.source == Reuse.POOL else self._peer
            # Prices are asked for one copy, however many of them this layout reads.
            fit.observe((1, result.snapshot_bytes or result.moved_bytes), result.seconds, now)
            self.peer, self.pool = TransferCost(*self._peer.rates), TransferCost(*self._pool.rates)
