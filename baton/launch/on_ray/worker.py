"""One worker on Ray, over all its restarts."""

from collections.abc import Callable

from baton.launch.on_ray.group import WorkerGroup
from baton.launch.supervisor import Supervised


class RayWorker(Supervised):
    """Owns the worker's current placement group. Each start takes a new one."""

    _backoff_seconds = 5.0

    def __init__(self, make_group: Callable[[], WorkerGroup]) -> None:
        self._make_group, self.group = make_group, make_group()
        self.name = self.group.name
        self.has_announced_wait = False

    @property
    def has_exited(self) -> bool:
        return not self.group.is_alive()

    def explain_exit(self) -> str:
        return self.group.exit_reason

    def _launch(self) -> None:
        self.group.start()

    def _prepare_restart(self, age_seconds: float) -> None:
        self.group, self.has_announced_wait = self._make_group(), False
