from hypothesis import given
from hypothesis import strategies as st

from cluster_api.keys import CHUNK_TOKENS, PrefixKeys, floor_to_chunk, pack_tokens
from router.prefix.history import PromptHistory


def keys_of(tokens):
    return PrefixKeys(pack_tokens(tokens))


def count_common(first, second):
    return sum(a == b for a, b in zip(first, second, strict=False))  # none agree after parting


@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 300)), min_size=2, max_size=8))
def test_a_prompt_is_seen_as_far_as_the_closest_earlier_one_goes(lengths):
    history, earlier = PromptHistory(), []
    for number, (num_common, num_own) in enumerate(lengths, 1):
        tokens = [0] * num_common + [number] * num_own
        shared = {
            keys_of(other).at(len(other) - 1): count_common(other[:-1], tokens[:-1])
            for other in earlier
        }
        seen = history.record(keys_of(tokens), 0)
        assert seen.num_tokens == floor_to_chunk(max(shared.values(), default=0))
        assert shared.get(seen.key, 0) >= seen.num_tokens
        earlier.append(tokens)


def test_it_remembers_one_generation_and_forgets_after_two(monkeypatch):
    monkeypatch.setattr("router.prefix.history._GENERATION_CHUNKS", 1000)
    prompts = [keys_of([number] * (99 * CHUNK_TOKENS + 1)) for number in range(100)]

    def is_remembered(num_between):
        history = PromptHistory()
        for keys in prompts[: 50 + num_between]:
            history.record(keys, 0)
        return history.record(prompts[49], 0).num_tokens == 99 * CHUNK_TOKENS

    assert is_remembered(10) and not is_remembered(22)


def test_a_prefix_that_comes_twice_with_no_state_becomes_a_branch():
    history = PromptHistory()
    first, second, third = (keys_of([0] * 5000 + [number] * 200) for number in (1, 2, 3))
    history.record(first, 0)
    assert history.branches(third, 0) == []
    history.record(second, 0)
    assert [history.branches(third, cached) for cached in (0, 4991, 4992)] == [[4992], [4992], []]
