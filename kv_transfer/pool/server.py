"""`baton store`: Mooncake's master, and a member that lends it memory."""

import logging
import os
import signal
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.exits import end_with_parent
from kv_transfer.mooncake.native import PRIVATE_LIBRARIES, import_mooncake
from kv_transfer.pool.mooncake import connect, is_listening

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


def run_store(config: Config, join: str | None) -> None:
    """With `join`, only lend memory to the master there. Ends by a signal, or with its master."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Mooncake takes GPU memory for a context
    import_mooncake("store")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    master = None if join else _start_master(config)
    address = join or join_address(config.reachable_host, config.pool.port)
    if join:
        logger.info("waiting for the master at %s", address)
    while not is_listening(address):
        _require_alive(master)
        time.sleep(_TICK_SECONDS)
    lent_bytes, member = config.pool.memory_bytes, None
    if lent_bytes:
        link = config.reachable_host, config.transfer.protocol, config.transfer.devices
        member = connect(address, *link, lent_bytes, _prepare_ssd(config))
    logger.info("lending %d MiB to the store at %s", lent_bytes >> 20, address)
    try:
        while True:
            _require_alive(master)
            time.sleep(_TICK_SECONDS)
    finally:
        del member


def _start_master(config: Config) -> "subprocess.Popen[bytes]":
    spec = find_spec("mooncake")
    assert spec and spec.origin
    pool = config.pool
    command = [
        str(Path(spec.origin).with_name("mooncake_master")),
        f"--rpc_address={config.host}",
        f"--rpc_port={pool.port}",
        f"--metrics_host={config.host}",
        f"--metrics_port={pool.port + 1}",
        "--rpc_thread_num=4",
        "--enable_metric_reporting=false",
        # Whatever was touched this recently cannot be evicted, and a read must end within it.
        f"--default_kv_lease_ttl={round(pool.timeout_seconds * 1000)}",
        "--client_ttl=5",
        # A write that was cut off blocks its key and holds its memory for this long.
        f"--put_start_discard_timeout_sec={round(pool.timeout_seconds) + 1}",
        f"--put_start_release_timeout_sec={round(pool.timeout_seconds) + 60}",
    ]
    if pool.ssd_path is not None:
        # Offloading at each write instead would let a burst evict objects that are not yet on disk.
        command += ["--enable_offload=true", "--offload_on_evict=true"]
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(PRIVATE_LIBRARIES)])
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(libraries)}
    try:
        return subprocess.Popen(command, env=environment, preexec_fn=end_with_parent)
    except OSError as error:
        raise UserError(f"cannot run {command[0]}: {error.strerror}") from None


def _prepare_ssd(config: Config) -> str:
    if config.pool.ssd_path is None:
        return ""
    folder = config.pool.ssd_path.expanduser().resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"pool.ssd_path: cannot make {folder}: {error.strerror}") from None
    for name, value in {
        "TOTAL_SIZE_LIMIT_BYTES": config.pool.ssd_bytes,
        "BUCKET_MAX_TOTAL_SIZE": config.pool.ssd_bytes,
        "BUCKET_EVICTION_POLICY": "lru",
        # Only a full bucket is written, so several must fit in memory.
        "BUCKET_SIZE_LIMIT_BYTES": min(256 << 20, config.pool.memory_bytes // 4),
        "LOCAL_BUFFER_SIZE_BYTES": 16 * config.pool.window_bytes,
        "HEARTBEAT_INTERVAL_SECONDS": 1,
    }.items():
        os.environ.setdefault(f"MOONCAKE_OFFLOAD_{name}", str(value))
    return str(folder)


def _require_alive(master: "subprocess.Popen[bytes] | None") -> None:
    if master is not None and master.poll() is not None:
        raise UserError(f"mooncake_master exited with status {master.returncode}")
