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
    output = Fields(num_scheduled_tokens={"r": 100}, scheduled_spec_decode_tokens={})
    clock, seconds = Fields(), []
    scheduler = Fields(
        schedule=lambda: output,
        get_grammar_bitmask=lambda: None,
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
    clock.perf_counter = iter(times).__next__
    for _ in range(2):
        scheduler.schedule()
        scheduler.get_grammar_bitmask()
    for _ in range(2):
        scheduler.update_from_output(output, None)
        seconds.append(meter.take().seconds)
    assert seconds == expected
