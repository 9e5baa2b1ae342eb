"""Mooncake's Transfer Engine."""

import os
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from cluster_api.channels import join_address
from cluster_api.config.transfer import TransferConfig
from cluster_api.errors import UserError
from kv_transfer.loopback import confine_listeners
from kv_transfer.native import import_mooncake

# Mooncake 0.3.13 fails above about 2,048 queued pieces.
_MAX_PIECES = 1024


class TransferError(Exception):
    """A pull failed. The tokens are computed instead."""


class Transport:
    """One engine, with its own port and connections. Dropping it closes them."""

    def __init__(self, config: TransferConfig, host: str) -> None:
        if config.protocol == "rdma" and not any(Path("/sys/class/infiniband").glob("*")):
            # Mooncake would fall back to TCP without a word.
            raise UserError("transfer.protocol is rdma, but this machine has no RDMA device")
        if config.protocol == "tcp":
            os.environ.setdefault("MC_FORCE_TCP", "1")
        if config.protocol == "nvlink_intra":
            os.environ.setdefault("MC_INTRANODE_NVLINK", "1")
        self._engine = import_mooncake("engine").TransferEngine()
        if self._engine.initialize(host, "P2PHANDSHAKE", config.protocol, config.devices) != 0:
            raise UserError(f"Mooncake could not start its {config.protocol} transport on {host}")
        confine_listeners(host)
        self.endpoint = join_address(host, self._engine.get_rpc_port())

    def register(self, address: int, num_bytes: int) -> None:
        if self._engine.register_memory(address, num_bytes) != 0:
            raise UserError(f"Mooncake could not register {num_bytes} bytes")

    def read(self, endpoint: str, target: int, pieces: Sequence[tuple[int, int]]) -> None:
        """Fill registered memory from `target` on. After an error, bytes may still arrive."""
        sources, lengths = [piece[0] for piece in pieces], [piece[1] for piece in pieces]
        targets = list(accumulate(lengths[:-1], initial=target))
        for start in range(0, len(pieces), _MAX_PIECES):
            part = slice(start, start + _MAX_PIECES)
            batch = targets[part], sources[part], lengths[part]
            if self._engine.batch_transfer_sync_read(endpoint, *batch) != 0:
                raise TransferError(f"reading from {endpoint} failed")
