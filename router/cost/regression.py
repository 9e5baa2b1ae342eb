"""Learning `seconds = rates . amounts` from timings that include first calls and stalls."""

from collections import deque
from collections.abc import Sequence
from operator import mul

import numpy as np

_SAMPLES_PER_SHAPE = 7
_SETTLED_SAMPLES = 3
_REFIT_SECONDS = 5.0
# Standard deviations of logarithms: a timing is good to a fifth, a guess to a factor of seven.
_NOISE, _GUESS_NOISE = 0.2, 2.0
_ITERATIONS = 12

_Sample = tuple[Sequence[int], float]


class OnlineRegression:
    """Samples are sorted into shapes, a factor of four apart in each amount.

    Each shape gives one point, its median, so a million decode steps do not drown ten prefills.
    A shape's first call may compile a kernel or open a connection: if slow, it is not believed.
    """

    def __init__(self, guess: Sequence[float]) -> None:
        self.rates = tuple(guess)
        self._guess = np.log(guess)
        # The first rate is a fixed overhead. The others are likely to be wrong together.
        together = np.sign(np.arange(len(guess)))
        self._trust = np.linalg.inv(np.eye(len(guess)) + np.outer(together, together))
        self._trust /= _GUESS_NOISE**2
        self._shapes: dict[tuple[int, ...], deque[_Sample]] = {}
        self._fitted_at = 0.0

    def predict(self, amounts: Sequence[int]) -> float:
        seconds: float = sum(map(mul, self.rates, amounts))
        return seconds

    def observe(self, amounts: Sequence[int], seconds: float, now: float) -> bool:
        """Returns whether the fit already knew work of this shape."""
        if not 0 < seconds < float("inf"):
            return False
        shape = tuple([(amount.bit_length() + 1) >> 1 for amount in amounts])
        samples = self._shapes.get(shape)
        if samples is None:
            samples = self._shapes[shape] = deque(maxlen=_SAMPLES_PER_SHAPE)
        samples.append((amounts, seconds))
        is_known = len(samples) > _SETTLED_SAMPLES
        if not is_known or now - self._fitted_at > _REFIT_SECONDS:
            self._fitted_at = now
            self._refit()
        return is_known

    def _slowness(self, sample: _Sample) -> float:
        return sample[1] / self.predict(sample[0])

    def _refit(self) -> None:
        """Gauss-Newton on logarithms: rates stay positive, and errors count in proportion."""
        points = [
            sorted(samples, key=self._slowness)[(len(samples) - 1) // 2]
            for samples in self._shapes.values()
            if len(samples) > 1 or self._slowness(samples[0]) < 2
        ]
        if not points:
            return
        amounts = np.array([point[0] for point in points], float)
        observed, logs = np.log([point[1] for point in points]), np.log(self.rates)
        for _ in range(_ITERATIONS):
            parts = amounts * np.exp(logs)
            totals = parts.sum(axis=1)
            slopes, errors = parts / totals[:, None], observed - np.log(totals)
            weighted = slopes.T / (_NOISE * np.maximum(_NOISE, np.abs(errors)))  # Huber's
            change = np.linalg.solve(
                weighted @ slopes + self._trust,
                weighted @ errors + self._trust @ (self._guess - logs),
            )
            largest = np.abs(change).max()
            logs += change / max(1.0, largest)
            if largest < 0.02:
                break
        self.rates = tuple(np.exp(logs).tolist())
