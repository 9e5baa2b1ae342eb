"""`baton store`: Mooncake's master, the directory, and a member that lends it memory."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import threading
import time
from importlib.util import find_spec
from pathlib import Path

from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.exits import end_with_parent
from kv_transfer.mooncake.native import PRIVATE_LIBRARIES, import_mooncake
from kv_transfer.pool.directory_server import DirectoryServer
from kv_transfer.pool.master import MasterView
from kv_transfer.pool.mooncake import connect, is_listening
from kv_transfer.pool.ssd import SsdFolder
from kv_transfer.pool.ssd_member import MemberOrders

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


def run_store(config: Config, join: str | None) -> None:
    """With `join`, only lend memory to the master there. Ends by a signal, or with its master."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Mooncake takes GPU memory for a context
    import_mooncake("store")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The directory listens first, or a worker might find the master and start one of its own.
    listener = None if join else _listen_for_workers(config)
    master = None if join else _start_master(config)
    address = join or join_address(config.reachable_host, config.pool.port)
    if listener:
        serving = DirectoryServer(MasterView(address)).serve(listener)
        threading.Thread(target=asyncio.run, args=(serving,), daemon=True).start()
    if join:
        logger.info("waiting for the master at %s", address)
    while not is_listening(address):
        _require_alive(master)
        time.sleep(_TICK_SECONDS)
    link = address, config.reachable_host, config.transfer.protocol, config.transfer.devices
    lent_bytes, client, ssd_member = config.pool.memory_bytes, None, None
    if lent_bytes and config.pool.ssd_path is not None:
        ssd_member = _start_ssd_member(MemberOrders(pool=config.pool, link=link))
    if lent_bytes and ssd_member is None:
        client = connect(*link, lent_bytes)
    logger.info("lending %d MiB to the store at %s", lent_bytes >> 20, address)
    try:
        while True:
            _require_alive(master)
            _require_alive(ssd_member, "the member with the SSD")
            time.sleep(_TICK_SECONDS)
    finally:
        del client


def _start_ssd_member(orders: MemberOrders) -> "subprocess.Popen[bytes] | None":
    """Returns once its memory is lent, or None if it could not start."""
    folder = SsdFolder(orders.pool).path
    ours, orders.ready_descriptor = os.pipe()
    process = subprocess.Popen(orders.command(), pass_fds=[orders.ready_descriptor])
    os.close(orders.ready_descriptor)
    with open(ours, "rb") as ready:
        if ready.readline():
            return process
    process.wait()
    logger.warning("pool.ssd_path %s cannot be used; the pool goes on in memory", folder)
    return None


def _listen_for_workers(config: Config) -> socket.socket | None:
    pool = config.pool
    port = pool.directory_port or pool.port + 2
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        logger.warning(
            "the directory cannot have port %d (%s), so each worker will list the pool itself: "
            "set pool.directory_port here and on the workers",
            port,
            error,
        )
        return None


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
        # Each object goes to disk once it is written. If that waited for its eviction, a shared
        # prefix, which is never evicted, would be missing from every entry after a restart.
        command.append("--enable_offload=true")
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(PRIVATE_LIBRARIES)])
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(libraries)}
    try:
        return subprocess.Popen(command, env=environment, preexec_fn=end_with_parent)
    except OSError as error:
        raise UserError(f"cannot run {command[0]}: {error.strerror}") from None


def _require_alive(child: "subprocess.Popen[bytes] | None", name: str = "mooncake_master") -> None:
    if child is not None and child.poll() is not None:
        raise UserError(f"{name} exited with status {child.returncode}")
