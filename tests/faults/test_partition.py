import os
import subprocess
import sys

import pytest

from tests.support.own_network import require_namespaces
from tests.support.programs import REPOSITORY, program

pytestmark = pytest.mark.engine

ISOLATED = "unshare", "--map-root-user", "--net"


def test_stream_survives_a_partition_and_the_worker_returns_empty(tmp_path):
    ip = program("ip")
    require_namespaces(*ISOLATED, ip, "link", "add", "type", "veth")
    own = {"OMP_NUM_THREADS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*ISOLATED, sys.executable, "-m", "tests.faults.partition", ip, tmp_path]
    ended = subprocess.run(
        command, cwd=REPOSITORY, env=os.environ | own, capture_output=True, text=True, timeout=280
    )
    assert ended.stdout == "survived\n", ended.stderr
