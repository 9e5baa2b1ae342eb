from dataclasses import replace

import pytest

from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.pool.names import POOL_FORMAT, ChainLink, ObjectNames

NAMES = ObjectNames("fingerprint", ["r0of2", "r1of2"], ["s0of2", "s1of2"], 64)


def entry(length, **key_options):
    keys = PrefixKeys(pack_tokens(range(length)), **key_options)
    end = ChainLink(length, keys.at(length), keys.chain[-1])
    return end, NAMES.of_entry(end, keys.chain)


@pytest.mark.parametrize("length", [1, 63, 64, 65, 128, 200])
def test_an_entry_is_offered_only_with_every_one_of_its_objects(length):
    end, names = entry(length)
    assert NAMES.whole_entries(names) == [end]
    for lost in names:
        assert NAMES.whole_entries(set(names) - {lost}) == []


def test_entries_share_the_rows_of_their_common_chunks():
    assert len(set(entry(130)[1]) & set(entry(200)[1])) == 2 * len(NAMES.row_parts)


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


def changes_after(directory, started, listed):
    directory.listings.put((started, listed))
    gone, came = directory.take_changes()
    return gone, [info.key for info in came]


def test_a_directory_reports_what_each_listing_changes():
    directory, (first, _), (second, _) = PoolDirectory(), entry(10), entry(20)
    assert changes_after(directory, 1, [first]) == ([], [first.key])
    assert changes_after(directory, 2, [first]) == ([], [])
    assert changes_after(directory, 3, [second]) == ([first.key], [second.key])
    assert changes_after(directory, 100, [second]) == ([], [second.key])
    assert changes_after(directory, 101, None) == ([second.key], [])
    assert not directory.is_up


def test_an_older_listing_does_not_undo_what_the_worker_saw():
    directory, (written, _), (missed, _) = PoolDirectory(), entry(10), entry(20)
    directory.add(written, now=5)
    directory.remove(missed.key, now=5)
    assert changes_after(directory, 4, [missed]) == ([missed.key], [written.key])
    assert changes_after(directory, 6, [missed]) == ([written.key], [missed.key])
