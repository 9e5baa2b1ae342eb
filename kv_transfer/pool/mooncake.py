"""Starting a Mooncake Store client, for a member that lends memory or for a worker."""

import os
import socket
from typing import Any

from cluster_api.errors import UserError
from kv_transfer.mooncake.loopback import confine_listeners
from kv_transfer.mooncake.native import import_mooncake, tcp_environment
from kv_transfer.mooncake.rdma import require_rdma

_SCRATCH_BYTES = 1 << 20


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_listening(address: str) -> bool:
    try:
        socket.create_connection(split_address(address), timeout=1).close()
    except OSError:
        return False
    return True


def store_protocol(transfer_protocol: str) -> str:
    """The pool is host memory, which NVLink does not reach."""
    return "rdma" if transfer_protocol == "rdma" else "tcp"


def connect(
    master: str, host: str, protocol: str, devices: str, lent_bytes: int = 0, ssd_path: str = ""
) -> Any:
    """May block for minutes if the master does not answer."""
    protocol = store_protocol(protocol)
    os.environ.pop("MC_INTRANODE_NVLINK", None)
    if protocol == "tcp":
        os.environ.update(tcp_environment())
    else:
        devices = require_rdma(devices)
    os.environ.setdefault("MC_STORE_CLIENT_METRIC", "0")
    os.environ.setdefault("MC_YLT_LOG_LEVEL", "critical")
    store = import_mooncake("store").MooncakeDistributedStore()
    status = store.setup(
        local_hostname=host,
        metadata_server="P2PHANDSHAKE",
        global_segment_size=lent_bytes,
        local_buffer_size=_SCRATCH_BYTES,
        protocol=protocol,
        rdma_devices=devices,
        master_server_addr=master,
        enable_ssd_offload=bool(ssd_path),
        ssd_offload_path=ssd_path,
    )
    if status != 0:
        raise UserError(f"Mooncake could not join the store at {master} (status {status})")
    confine_listeners(host)
    return store
