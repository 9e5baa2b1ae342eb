"""What metrics and traces may follow in a request's lifecycle, beyond the outputs that it emits."""

from typing import Literal

from cluster_api.proto.worker_pb2 import PullResult

MoveReason = Literal["worker_lost", "unhealthy", "drain", "pull_failed", "evicted"]


class LifecycleObserver:
    """Override what you need. Each call comes as the event happens."""

    def on_prefilled(self) -> None:
        """The remote prefill has ended, well or badly."""

    def on_pull(self, worker_id: str, result: PullResult) -> None:
        """`worker_id` is the worker that pulled."""

    def on_move(self, reason: MoveReason) -> None:
        """The request has left its decode worker. A new placement or an error follows."""
