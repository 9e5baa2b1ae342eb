from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from engine_host.step_policy import PendingPrompt, StepInputs
from prefill_worker.policy import PromptOrder

STEP, BLOCK = 16_384, 768


class Worker:
    """Carries out the grants, with a block for every 768 tokens."""

    def __init__(self, num_blocks=10_000, num_slots=32):
        self.order, self.prompts, self.ended = PromptOrder(), {}, []
        self.num_blocks, self.num_slots, self.held = num_blocks, num_slots, {}

    def add(self, name, num_tokens, **fields):
        blocks = -(-num_tokens // BLOCK)
        self.prompts[name] = PendingPrompt(name, num_tokens, num_tokens, blocks, **fields)

    def step(self):
        free = self.num_blocks - sum(self.held.values()), self.num_slots - len(self.held)
        grants = self.order.fill(StepInputs(list(self.prompts.values()), STEP, 0, *free), STEP)
        for name, count in grants.items():
            prompt = self.prompts[name]
            left = prompt.num_remaining_tokens - count
            missing = -(-left // BLOCK)
            self.held[name] = self.held.get(name, 0) + prompt.num_missing_blocks - missing
            self.prompts[name] = replace(
                prompt,
                num_remaining_tokens=left,
                max_chunk_tokens=left,
                num_missing_blocks=missing,
                has_memory=True,
            )
        assert sum(self.held.values()) <= self.num_blocks and len(self.held) <= self.num_slots
        for name in [name for name in grants if not self.prompts[name].num_remaining_tokens]:
            del self.prompts[name], self.held[name]
            self.ended.append(name)
        return grants


lengths = st.lists(st.integers(1, 130_000), min_size=1, max_size=20)


@given(lengths)
def test_a_step_with_work_waiting_runs_full(sizes):
    worker = Worker()
    for index, size in enumerate(sizes):
        worker.add(str(index), size)
    while left := sum(prompt.num_remaining_tokens for prompt in worker.prompts.values()):
        assert sum(worker.step().values()) == min(left, STEP)


@given(lengths, st.integers(170, 400), st.integers(1, 4))
def test_a_started_prompt_never_lacks_memory_however_others_arrive(sizes, num_blocks, num_slots):
    worker = Worker(num_blocks, num_slots)
    for index, size in enumerate(sizes):
        worker.add(str(index), size)
        assert worker.step()
    while worker.prompts:
        assert worker.step()


def test_prompts_finish_one_after_another_the_shortest_first():
    worker = Worker()
    for name, size in {"long": 100_000, "short": 35_000, "middle": 60_000}.items():
        worker.add(name, size)
    assert [list(worker.step()) for _ in range(4)] == [
        ["short"],
        ["short"],
        ["short", "middle"],
        ["middle"],
    ]


def test_a_small_turn_rides_with_a_prompt_that_has_aged_past_it():
    worker = Worker()
    worker.add("long", 100_000)
    while worker.prompts["long"].num_remaining_tokens > 20_000:
        worker.step()
    worker.add("turn", 4_000)
    assert worker.step() == {"turn": 4_000, "long": STEP - 4_000}


@given(st.sampled_from([700, 4_000, 16_000]), st.sampled_from([140, 10_000]))
def test_a_flood_of_shorter_prompts_starves_no_long_one(size, num_blocks):
    worker = Worker(num_blocks)
    worker.add("long", 100_000)
    for step in range(60):
        for index in range(STEP // size + 1):
            worker.add(f"{step}-{index}", size)
        worker.step()
    assert "long" in worker.ended


def test_a_more_urgent_prompt_goes_before_a_shorter_one():
    worker = Worker()
    worker.add("short", 100, priority=1)
    worker.add("urgent", 50_000)
    assert worker.step() == {"urgent": STEP}
