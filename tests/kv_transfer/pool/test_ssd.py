"""A real store with a folder on SSD, through restarts, purges and a failing disk."""

import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.cluster import wait_for
from tests.support.own_network import in_own_network
from tests.support.pool_rank import pool_rank
from tests.support.store import free_store_address, names_in, running_store

pytestmark = pytest.mark.engine


def bytes_in(folder):
    total = 0
    for file in folder.iterdir():
        with suppress(FileNotFoundError):  # the store has just removed it
            total += file.stat().st_size
    return total


def files_naming(folder, text):
    return [file for file in folder.glob("*.meta") if text.encode() in file.read_bytes()]


def wait_for_disk(address, folder):
    entries = [name for name in names_in(address) if not name.startswith("baton/purged/")]
    wait_for(lambda: all(files_naming(folder, name) for name in entries), what="the disk")


def test_entries_outlast_a_crash_and_a_purge_removes_one_models_for_good(tmp_path):
    address, ssd = free_store_address(), tmp_path / "ssd"
    flags = "--memory=32MiB", f"--set=pool.ssd_path={ssd}"
    with pool_rank(address) as rank, pool_rank(address, "another") as other:
        with running_store(tmp_path, address, *flags) as store:
            rank.write(1100)
            rank.write(1200)
            other.write(700)
            wait_for_disk(address, ssd)
            store.signal(signal.SIGKILL)
        with running_store(tmp_path, address, *flags) as store:
            wait_for(lambda: rank.listed() == [1100, 1200] and rank.resumes(1200))
            rank.purge()
            wait_for(lambda: not files_naming(ssd, "baton/2/fingerprint/"), what="the purge")
            wait_for(lambda: other.resumes(700), what="the other model's entry")
            rank.write(600)  # its first span has the name of one that was purged
            wait_for_disk(address, ssd)
            store.signal(signal.SIGKILL)
        with running_store(tmp_path, address, *flags):
            wait_for(lambda: rank.resumes(600) and other.resumes(700))
            wait_for(lambda: rank.listed() == [600])
            assert not rank.resumes(1200)


def test_damaged_files_and_distrusted_entries_are_misses_after_a_restart(tmp_path):
    address, ssd = free_store_address(), tmp_path / "ssd"
    flags = "--memory=32MiB", f"--set=pool.ssd_path={ssd}"
    with pool_rank(address) as rank:
        with running_store(tmp_path, address, *flags) as store:
            rank.distrust("faulty")
            wait_for_disk(address, ssd)
            time.sleep(2)  # a distrust reaches this far ahead
            rank.write(100, writer="faulty")
            assert rank.resumes(100)
            rank.distrust("faulty")  # its record's file keeps the first time
            for length in (200, 300, 400):
                rank.write(length)
            wait_for_disk(address, ssd)
            store.signal(signal.SIGKILL)
        files_naming(ssd, "/s0of2/200/")[0].with_suffix(".bucket").write_bytes(b"short")
        files_naming(ssd, "/s0of2/300/")[0].write_bytes(b"")
        with running_store(tmp_path, address, *flags):
            wait_for(lambda: rank.listed() == [100, 200, 400] and rank.resumes(400))
            assert not any(map(rank.resumes, (100, 200, 300)))
            assert rank.resumes(400)  # at once: one bad file does not cost the connection
            rank.write(200)
            assert rank.resumes(200)


@in_own_network
def test_a_disk_without_space_or_that_turned_read_only_leaves_the_pool_in_memory(tmp_path):
    address, ssd = free_store_address(), tmp_path / "ssd"
    flags = "--memory=32MiB", f"--set=pool.ssd_path={ssd}", "--set=pool.timeout_seconds=1"
    ssd.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5m", "tmpfs", ssd], check=True)
    with pool_rank(address, state_bytes=2 << 20) as rank:
        with running_store(tmp_path, address, *flags):
            for session in range(10):
                rank.write(100, salt=str(session))
                assert rank.resumes(100, salt=str(session))
        subprocess.run(["mount", "-o", "remount,ro", ssd], check=True)
        with running_store(tmp_path, address, *flags) as store:
            rank.write(200)
            assert rank.resumes(200)
            assert "goes on in memory" in store.log.read_text()


@pytest.mark.parametrize("is_failing", [False, True])
def test_a_full_or_failing_disk_stays_within_its_limit_and_the_pool_takes_more(
    tmp_path, is_failing
):
    address, ssd = free_store_address(), tmp_path / "ssd"
    flags = "--memory=32MiB", f"--set=pool.ssd_path={ssd}", "--set=pool.ssd_bytes=16MiB"
    with (
        running_store(tmp_path, address, *flags, "--set=pool.timeout_seconds=1") as store,
        pool_rank(address, state_bytes=2 << 20) as rank,
    ):
        if is_failing:  # each head's write then fails halfway
            for child in psutil.Process(store.process.pid).children():
                child.rlimit(psutil.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        for session in range(14):
            rank.write(100, salt=str(session))
            assert rank.resumes(100, salt=str(session))
        wait_for(lambda: bytes_in(ssd) <= (1 if is_failing else 16) << 20, 10, "the limit")
        assert bytes_in(ssd)
