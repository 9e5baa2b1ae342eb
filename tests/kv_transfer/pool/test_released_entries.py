"""What commit 21cf3f7 stored still resumes.

`tests/release/pool` has what that commit's worker and store made of `known_bytes`: the objects of
an entry of 150 tokens, and the files on SSD of one of 200. Never make them again with later code.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import HOST, free_port, wait_for
from tests.support.pool_rank import pool_rank
from tests.support.store import free_store_address, running_store

pytestmark = pytest.mark.engine

RELEASED = Path(__file__).parents[2] / "release" / "pool"
PUT_OBJECTS = f"""
import base64, json, os, sys
from kv_transfer.pool.mooncake import connect
store = connect(sys.argv[1], "{HOST}", "tcp", "")
objects = json.load(open(sys.argv[2])).items()
os._exit(any([store.put(name, base64.b64decode(value)) for name, value in objects]))
"""


def test_entries_in_memory_and_on_ssd_resume_from_a_master_without_a_directory(tmp_path):
    """A released store has none, and one that is restarted no longer has its memory."""
    address, ssd = free_store_address(), shutil.copytree(RELEASED / "ssd", tmp_path / "ssd")
    flags = f"--set=pool.ssd_path={ssd}", f"--set=pool.directory_port={free_port()}"
    with running_store(tmp_path, address, "--memory=32MiB", *flags), pool_rank(address) as rank:
        command = [sys.executable, "-c", PUT_OBJECTS, address, RELEASED / "objects.json"]
        subprocess.run(command, check=True, timeout=60)
        wait_for(lambda: rank.listed() == [150, 200], what="both entries in the directory")
        wait_for(lambda: rank.resumes(150, "memory"))
        assert rank.resumes(200, "ssd")
        rank.purge()
        wait_for(lambda: not any(b"baton/1/" in f.read_bytes() for f in ssd.glob("*.meta")))
