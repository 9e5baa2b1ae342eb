"""How the limit on the sessions in play moves."""

import math

from cluster_api.config.admission import AdmissionConfig
from router.scheduling.sessions import TrackedSession
from router.scheduling.working_set import WorkingSet


def test_after_an_overflow_the_limit_recovers_soon_and_passes_that_size_only_slowly():
    working_set = WorkingSet(AdmissionConfig(session_idle_seconds=1))
    sessions = [TrackedSession(str(number)) for number in range(100)]
    for session in sessions:
        working_set.begin_turn(session, "", 1, 1)
        working_set.end_turn(session, 0)
    for session in sessions[:50]:
        working_set.note_loss(0)
        working_set.retire(session)
    first, soon, later, last = map(working_set.limit_bytes, (0, 6, 30, 100))
    assert first < 50 < 60 < soon < later < 80 and last == math.inf
