"""A real store with a folder on SSD, through restarts, purges and a failing disk."""

import signal

import psutil
import pytest

from tests.support.cluster import wait_for
from tests.support.pool_rank import pool_rank
from tests.support.store import free_store_address, names_in, running_store

pytestmark = pytest.mark.engine


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def files_naming(folder, text):
    return [file for file in folder.glob("*.meta") if text.encode() in file.read_bytes()]


def test_entries_outlast_a_crash_and_a_purge_removes_one_models_for_good(tmp_path):
    address, ssd = free_store_address(), tmp_path / "ssd"
    flags = "--memory=32MiB", f"--set=pool.ssd_path={ssd}"

    def wait_for_disk():
        entries = [name for name in names_in(address) if name.startswith("baton/2/")]
        wait_for(lambda: all(files_naming(ssd, name) for name in entries), what="the disk")

    with pool_rank(address) as rank, pool_rank(address, "another") as other:
        with running_store(tmp_path, address, *flags) as store:
            rank.write(1100)
            rank.write(1200)
            other.write(700)
            wait_for_disk()
            store.signal(signal.SIGKILL)
        with running_store(tmp_path, address, *flags) as store:
            wait_for(lambda: rank.listed() == [1100, 1200] and rank.resumes(1200))
            rank.purge()
            wait_for(lambda: not files_naming(ssd, "baton/2/fingerprint/"), what="the purge")
            wait_for(lambda: other.resumes(700), what="the other model's entry")
            rank.write(600)  # its first span has the name of one that was purged
            wait_for_disk()
            store.signal(signal.SIGKILL)
        with running_store(tmp_path, address, *flags):
            wait_for(lambda: rank.resumes(600) and other.resumes(700))
            wait_for(lambda: rank.listed() == [600])
            assert not rank.resumes(1200)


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
