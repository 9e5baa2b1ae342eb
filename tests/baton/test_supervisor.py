"""The restart loop, with no process behind it."""

import pytest

from baton.launch.supervisor import Supervised, require_running, restart_exited
from cluster_api.errors import UserError


class ScriptedPart(Supervised):
    has_exited, num_starts = False, 0

    def explain_exit(self):
        return f"run {self.num_starts} failed"

    def _launch(self):
        self.has_exited, self.num_starts = False, self.num_starts + 1

    def _prepare_restart(self, age_seconds):
        self._backoff_seconds = 1000


def test_only_what_has_exited_restarts_and_not_before_its_backoff():
    parts = healthy, failing = ScriptedPart(), ScriptedPart()
    for part in parts:
        part.start()
    failing.has_exited = True
    assert list(restart_exited(parts)) == ["Restarting after an exit: run 1 failed"]
    failing.has_exited = True
    assert not list(restart_exited(parts))
    failing.started_at -= 1000
    assert len(list(restart_exited(parts))) == 1
    assert (healthy.num_starts, failing.num_starts) == (1, 3)


def test_an_exit_during_the_start_is_an_error():
    part = ScriptedPart()
    part.start()
    require_running([part])
    part.has_exited = True
    with pytest.raises(UserError, match="run 1 failed"):
        require_running([part])
