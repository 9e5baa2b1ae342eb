from types import SimpleNamespace as Fields

import pytest

from engine_host import steps


@pytest.mark.parametrize(
    ("device", "times", "expected"),
    [
        ("cpu", [0, 5, 5, 6, 6, 6], [5, 1]),
        ("cuda", [0, 0.1, 0.1, 0.2, 5, 6], [5, 1]),
        # The second is launched kernel by kernel. The first is one slow timing among many.
        ("cuda", [0, 1, 1, 9, 9, 9.5], [9, 8]),
    ],
)
def test_a_step_is_charged_its_own_time_though_steps_overlap(device, times, expected, monkeypatch):
    tokens, clock, seconds = {"r": 100}, Fields(), []
    request = Fields(num_computed_tokens=100, num_prompt_tokens=200, num_tokens=200)
    snapshots = Fields(states={"r": Fields(is_probe=False)}, get_request=lambda _: request)
    monkeypatch.setattr(steps, "time", clock)
    meter = steps.StepMeter(snapshots, is_synchronous=device == "cpu")
    clock.perf_counter = iter(times).__next__
    for _ in range(2):
        meter.before_schedule()
        meter.on_scheduled(tokens, {})
        meter.on_launched()
    for _ in range(2):
        meter.on_step_ended(tokens)
        seconds.append(meter.take().seconds)
    assert seconds == expected
