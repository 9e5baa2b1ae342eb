from cluster_api.config.admission import AdmissionConfig
from tests.support.routing import Desk, text


def test_new_limits_hold_for_new_requests_and_those_that_wait_keep_their_places():
    desk = Desk()
    desk.join("d", max_running=1)
    running, waiting = desk.ask(text(10)), desk.ask(text(10, 1))
    desk.dispatcher.set_admission(AdmissionConfig(max_queued_requests=2, max_queue_seconds=5))
    slow, extra = desk.ask(text(100, 2)), desk.ask(text(200, 3))
    assert extra.error and not slow.error
    desk.finish(running)
    assert waiting.plan
    desk.wait(6)
    assert slow.error
