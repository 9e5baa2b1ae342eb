"""What commit 21cf3f7 stored still resumes.

`tests/release/pool` has what that commit's worker and store made of `known_bytes`: the objects of
an entry of 150 tokens, and the files on SSD of one of 200. Never make them again with later code.
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from kv_transfer.mooncake.native import PRIVATE_LIBRARIES
from tests.support.cluster import HOST, wait_for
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


@contextmanager
def released_master(address):
    """With the flags that the released `baton store` gave it, and no directory beside it."""
    port, package = int(address.split(":")[1]), Path(find_spec("mooncake").origin).parent
    flags = (
        f"--rpc_address={HOST} --rpc_port={port} --metrics_host={HOST} --metrics_port={port + 1} "
        "--rpc_thread_num=4 --enable_metric_reporting=false --default_kv_lease_ttl=4000 "
        "--client_ttl=5 --put_start_discard_timeout_sec=5 --put_start_release_timeout_sec=64 "
        "--enable_offload=true --offload_on_evict=true"
    )
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(PRIVATE_LIBRARIES)])
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(libraries)}
    with subprocess.Popen([package / "mooncake_master", *flags.split()], env=environment) as master:
        try:
            yield
        finally:
            master.kill()


def test_entries_in_memory_and_on_ssd_resume_from_a_released_master(tmp_path):
    address, ssd = free_store_address(), shutil.copytree(RELEASED / "ssd", tmp_path / "ssd")
    flags = f"--join={address}", "--memory=32MiB", f"--set=pool.ssd_path={ssd}"
    with (
        released_master(address),
        running_store(tmp_path, address, *flags),
        pool_rank(address) as rank,
    ):
        command = [sys.executable, "-c", PUT_OBJECTS, address, RELEASED / "objects.json"]
        subprocess.run(command, check=True, timeout=60)
        wait_for(lambda: rank.listed() == [150, 200], what="both entries in the directory")
        wait_for(lambda: rank.resumes(150, "memory"))
        assert rank.resumes(200, "ssd")
        rank.write(700)
        wait_for(lambda: rank.listed() == [150, 200, 700] and rank.resumes(700))
        rank.purge()
        wait_for(lambda: not any(b"baton/1/" in f.read_bytes() for f in ssd.glob("*.meta")))
