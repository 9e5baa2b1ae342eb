from dataclasses import replace

import pytest

from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.pool.names import POOL_FORMAT, ChainLink, ObjectNames, PooledSnapshot

NAMES = ObjectNames("fingerprint", ("r0of2", "r1of2"), ("s0of2", "s1of2"))


def entry(length, version=POOL_FORMAT, **key_options):
    keys = PrefixKeys(pack_tokens(range(length)), **key_options)
    end = ChainLink(length, keys.at(length), keys.chain[-1])
    return PooledSnapshot(end, version), NAMES.in_format(version).of_entry(end, keys.chain)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("length", [1, 63, 64, 65, 128, 511, 512, 513, 1024, 1600])
def test_an_entry_is_offered_only_with_every_one_of_its_objects(length, version):
    end, names = entry(length, version)
    assert NAMES.whole_entries(names) == [end]
    for lost in names:
        assert NAMES.whole_entries([name for name in names if name != lost]) == []


def test_entries_share_the_rows_of_their_common_spans():
    assert len(set(entry(1030)[1]) & set(entry(1700)[1])) == 2 * len(NAMES.row_parts)


@pytest.mark.parametrize("is_answer", [False, True])
def test_a_listing_tells_whose_turn_an_entry_was(is_answer):
    plain, names = entry(700)
    turn = plain._replace(history=entry(600)[0].end, is_answer=is_answer)
    assert NAMES.whole_entries(names + NAMES.of_labels(turn)) == [turn]


@pytest.mark.parametrize("options", [{"salt": "tenant"}, {"media": [(3, "image")]}])
def test_another_salt_or_image_shares_no_object(options):
    assert not set(entry(200)[1]) & set(entry(200, **options)[1])


def test_other_weights_other_formats_and_stray_names_are_ignored():
    end, names = entry(100)
    newer = [name.replace(f"baton/{POOL_FORMAT}/", f"baton/{POOL_FORMAT + 1}/") for name in names]
    stray = ["", "x", NAMES.prefix, f"{NAMES.prefix}entry/x/y/z", f"{NAMES.prefix}entry/-1//"]
    assert replace(NAMES, fingerprint="other").whole_entries(names) == []
    assert NAMES.whole_entries(newer) == []
    assert NAMES.whole_entries([*stray, *names]) == [end]
