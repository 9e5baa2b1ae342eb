from types import SimpleNamespace as Fields

import pytest

from engine_host import steps


@pytest.mark.parametrize(
    ("device", "calls"),
    [
        ("cpu", [("launch", 0), ("launch", 5), ("read", 6), ("read", 6)]),
        ("cuda", [("launch", 0), ("launch", 0.1), ("read", 5), ("read", 6)]),
    ],
)
def test_each_of_two_overlapping_steps_is_charged_its_own_time(device, calls, monkeypatch):
    output, clock, seconds = Fields(num_scheduled_tokens={"r": 100}), Fields(), []
    scheduler = Fields(
        schedule=lambda: output,
        update_from_output=lambda *_: None,
        turns={"r": Fields(is_probe=False)},
        requests={"r": Fields(num_computed_tokens=100, num_prompt_tokens=200, num_tokens=200)},
        vllm_config=Fields(
            parallel_config=Fields(distributed_executor_backend="uni"),
            device_config=Fields(device_type=device),
        ),
    )
    monkeypatch.setattr(steps, "time", clock)
    meter = steps.StepMeter(scheduler)
    for call, at in calls:
        clock.perf_counter = lambda at=at: at
        if call == "launch":
            scheduler.schedule()
        else:
            scheduler.update_from_output(output, None)
            seconds.append(meter.take().seconds)
    assert seconds == [5, 1]
