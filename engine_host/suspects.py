"""Which requests a step that raised may be blamed on."""

from collections import deque
from collections.abc import Mapping, Sequence

from engine_host.engine import EngineObserver

_STEPS_IN_FLIGHT = 2


class RecentSteps(EngineObserver):
    """Remembers the requests of the steps that may still be running, on the engine's thread."""

    def __init__(self) -> None:
        self._steps = deque[Mapping[str, int]](maxlen=_STEPS_IN_FLIGHT)

    def on_scheduled(
        self, num_tokens: Mapping[str, int], drafts: Mapping[str, Sequence[int]]
    ) -> None:
        if num_tokens:
            self._steps.append(num_tokens)

    @property
    def request_ids(self) -> set[str]:
        return {request_id for step in self._steps for request_id in step}
