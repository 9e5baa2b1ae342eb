import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster_api.keys import KnownSegments, PrefixKeys, count_shared_tokens, pack_tokens

TOKENS = list(range(200))


def keys_of(tokens, salt="", media=()):
    return PrefixKeys(pack_tokens(tokens), salt, media)


@given(st.integers(0, 200), st.integers(0, 200))
def test_a_key_depends_only_on_the_tokens_below_it(length, split):
    grown = keys_of(TOKENS[:split])
    grown.extend(pack_tokens(TOKENS[split:]))
    assert grown.at(length) == keys_of(TOKENS[:length]).at(length)


def test_every_prefix_and_salt_has_its_own_key():
    keys = [keys_of([0] * 200, salt).at(n) for salt in ("", "a") for n in range(201)]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("offset", [0, 63, 64, 100])
def test_an_image_changes_the_keys_from_its_first_token_on(offset):
    first, second = (keys_of(TOKENS, media=[(offset, digest)]) for digest in "ab")
    assert [first.at(n) == second.at(n) for n in range(201)] == [n <= offset for n in range(201)]


@given(st.integers(0, 199))
def test_chains_agree_up_to_the_chunk_that_differs(position):
    other = [*TOKENS[:position], 999, *TOKENS[position + 1 :]]
    assert count_shared_tokens(keys_of(TOKENS).chain, keys_of(other).chain) == position // 64 * 64


def test_known_segments_give_the_same_keys_and_stay_few(monkeypatch):
    monkeypatch.setattr("cluster_api.keys._MAX_KNOWN_SEGMENTS", 8)
    known, tokens = KnownSegments(), list(range(4000))
    prompts = [tokens[:n] for n in (1, 959, 960, 961, 4000, 1920)] + [[*tokens[:1000], *tokens]]
    for salt, media in (("", ()), ("s", ()), ("s", [(970, "cat")]), ("s", [(970, "dog")])):
        for packed in map(pack_tokens, prompts * 2):
            remembered = PrefixKeys(packed, salt, media, known)
            assert remembered.chain == PrefixKeys(packed, salt, media).chain
    assert len(known) == 8
