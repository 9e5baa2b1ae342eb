"""What the host and the roles may ask of an engine, and what it tells its observers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from cluster_api.proto.generation_pb2 import Output
from cluster_api.proto.worker_pb2 import Load
from kv_transfer.scheduler.interfaces import EngineRequest
from kv_transfer.scheduler.manager import SnapshotManager
from kv_transfer.scheduler.request_state import RequestSnapshotState


class StepResult(NamedTuple):
    outputs: list[Output]
    """Of a step that ended, if one did."""
    did_compute: bool
    """Whether the model began another."""
    nan_request_ids: list[str]
    """The requests whose logits held NaN."""


class EngineObserver:
    """Hooks into each step, on the engine's thread. A step may start before the last one ends."""

    @property
    def has_work(self) -> bool:
        """Whether the engine must step for this observer, even if it has no request."""
        return False

    def before_schedule(self) -> None:
        """A step is about to be planned. A request that is added now may be in it."""

    def on_scheduled(
        self, num_tokens: Mapping[str, int], drafts: Mapping[str, Sequence[int]]
    ) -> None:
        """By request id. Each request's `num_computed_tokens` already counts this step."""

    def on_launched(self) -> None:
        """The newest step's kernels have all been launched."""

    def on_step_ended(self, num_tokens: Mapping[str, int]) -> None:
        """The oldest step's output has come, and is not applied yet."""

    def on_outputs(self, batches: Iterable[Any]) -> None:
        """It has been applied. `batches` are the engine's own objects."""

    def on_dropped(self, request_ids: Sequence[str]) -> None:
        """These requests were aborted or failed outside a step's own results."""


class RankGroup(Protocol):
    """Data-parallel engines, which can only step and leave together."""

    is_draining: bool
    """Set it when this engine begins to drain. The others learn of it at their next meeting."""
    is_leaving: bool
    """Set it when this engine is ready to exit."""
    is_any_draining: bool
    are_all_leaving: bool


class InferenceEngine(Protocol):
    """For the thread that made it only."""

    snapshots: SnapshotManager
    is_cpu: bool
    is_synchronous: bool
    """Whether the model does all of a step's work while the step is launched."""
    max_context_tokens: int
    max_logprobs: int

    @property
    def group(self) -> RankGroup | None: ...
    @property
    def has_work(self) -> bool: ...
    @property
    def has_finished_pulls(self) -> bool:
        """Whether a request's pull has ended, so that the next step can run it."""

    @property
    def has_spare_compute(self) -> bool:
        """Whether a slot is free, and no prompt is being computed."""

    def add_observer(self, observer: EngineObserver) -> None: ...
    def add_progress_listener(self, listener: Callable[[], None]) -> None:
        """`listener` is called from other threads when there is a reason to step."""

    def add_work_listener(self, listener: Callable[[], None]) -> None:
        """`listener` is called from another thread while a rank elsewhere compiles or computes."""

    def step(self) -> StepResult: ...
    def add_request(self, request: EngineRequest, state: RequestSnapshotState) -> None: ...
    def add_replay(
        self, request_id: str, answered: EngineRequest, num_tokens: int, state: RequestSnapshotState
    ) -> None:
        """Compute a finished request's first tokens as a prompt, at the lowest priority."""

    def abort(self, request_id: str) -> None: ...
    def stop_early(self, request_id: str) -> None:
        """End a request by length, after the tokens in flight or else after one more."""

    def is_running(self, request_id: str) -> bool: ...
    def recent_request_ids(self) -> Iterable[str]:
        """The requests in the engine, and those that left it within the last step."""

    def measure_load(self) -> Load: ...
