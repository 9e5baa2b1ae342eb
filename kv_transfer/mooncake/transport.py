"""Mooncake's Transfer Engine."""

import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate

from cluster_api.channels import join_address
from cluster_api.config.transfer import TransferConfig
from cluster_api.errors import UserError
from kv_transfer.mooncake.loopback import confine_listeners, hasten_listener
from kv_transfer.mooncake.native import import_mooncake, tcp_environment
from kv_transfer.mooncake.rdma import require_rdma
from kv_transfer.mooncake.teardown import EngineTeardown

# Mooncake 0.3.13 fails above about 2,048 queued pieces.
_MAX_PIECES = 1024
_MAX_NAP_SECONDS = 0.02
# Mooncake's handshake thread waits this long in each `accept`.
_ACCEPT_SECONDS = 1.0
# Each same-host engine maps a peer's memory for itself, inside a read, and unmaps it when it
# closes. Engines of one process that did so side by side have crashed the driver's batched copy.
_MAPPINGS_LOCK = threading.Lock()


class TransferError(Exception):
    """A pull failed."""


class ReadWaitEstimator:
    """How long to sleep before waiting for a read.

    Mooncake waits by spinning, which takes a core from the very threads that move TCP's bytes.
    """

    def __init__(self) -> None:
        self._seconds_per_byte = 1e-10

    def seconds_for(self, num_bytes: int) -> float:
        return min(self._seconds_per_byte * num_bytes, _MAX_NAP_SECONDS)

    def learn(self, num_bytes: int, slept_seconds: float, spun_seconds: float) -> None:
        """Settles just short of a read's duration. One slow read moves it only a little."""
        if spun_seconds < 0.02 * slept_seconds:
            self._seconds_per_byte *= 0.85
        else:
            taken = (slept_seconds + spun_seconds) / num_bytes
            self._seconds_per_byte = min(0.9 * taken, 1.25 * self._seconds_per_byte)


class MooncakeTransport:
    """Owns one Transfer Engine, with its port and connections.

    One thread reads through it. Registered memory must outlive it.
    """

    def __init__(self, config: TransferConfig, host: str, may_sleep: bool = True) -> None:
        self._naps = ReadWaitEstimator() if may_sleep and config.protocol == "tcp" else None
        self._maps_peers = config.protocol == "nvlink_intra"
        self._mapped: set[str] = set()
        self._turn = _MAPPINGS_LOCK if self._maps_peers else nullcontext()
        self._is_rdma = config.protocol == "rdma"
        devices = require_rdma(config.devices) if self._is_rdma else config.devices
        if config.protocol == "tcp":
            os.environ.update(tcp_environment())
        if config.protocol == "nvlink_intra":
            os.environ.setdefault("MC_INTRANODE_NVLINK", "1")
        # A read that its lane has given up on spins until this ends. Over RDMA, this is also how
        # a read from a dead peer ends, so there it comes first. Mooncake takes at least 5.
        seconds = int(config.timeout_seconds) + (-2 if self._is_rdma else 1)
        os.environ.setdefault("MC_TRANSFER_TIMEOUT", str(seconds))
        self._engine = import_mooncake("engine").TransferEngine()
        if self._engine.initialize(host, "P2PHANDSHAKE", config.protocol, devices) != 0:
            raise UserError(f"Mooncake could not start its {config.protocol} transport on {host}")
        self._teardown = EngineTeardown(self._engine) if self._is_rdma else None
        confine_listeners(host)
        self.endpoint = join_address(host, self._engine.get_rpc_port())

    def close(self) -> None:
        """No byte arrives after this. Other threads run while it waits.

        That is a second, or over RDMA 10 s and more after a read from a dead peer.
        """
        if self._teardown:
            del self._engine
            self._teardown.run()
            return
        # The destructor holds the GIL, but here it waits only for its own handshake thread.
        hasten_listener(self._engine.get_rpc_port())
        time.sleep(_ACCEPT_SECONDS + 0.05)
        with self._turn:
            del self._engine

    def holds_dead_memory(self) -> bool:
        """Whether it keeps a dead peer's cache allocated, which only closing it frees.

        The same-host transport maps a peer's GPU memory, and never unmaps it.
        """
        return any(map(_is_vacant, self._mapped))

    def register(self, address: int, num_bytes: int) -> None:
        if self._engine.register_memory(address, num_bytes) != 0:
            hint = " for RDMA: run `baton doctor`" if self._is_rdma else ""
            raise UserError(f"Mooncake could not register {num_bytes} bytes{hint}")

    def unregister(self, address: int) -> None:
        self._engine.unregister_memory(address)

    def read(self, endpoint: str, target: int, pieces: Sequence[tuple[int, int]]) -> None:
        """Fill registered memory from `target` on. After an error, bytes may still arrive."""
        if self._maps_peers and endpoint not in self._mapped:
            # Only a first read needs the peer to answer. A frozen one must not hold the lock.
            if self._engine.send_probe(endpoint) != 0:
                raise TransferError(f"{endpoint} does not answer")
            self._mapped.add(endpoint)
        sources, lengths = [piece[0] for piece in pieces], [piece[1] for piece in pieces]
        targets = list(accumulate(lengths[:-1], initial=target))
        for start in range(0, len(pieces), _MAX_PIECES):
            part = slice(start, start + _MAX_PIECES)
            batch = targets[part], sources[part], lengths[part]
            with self._turn:
                if self._read_batch(endpoint, *batch) != 0:
                    raise TransferError(f"reading from {endpoint} failed")

    def _read_batch(
        self, endpoint: str, targets: list[int], sources: list[int], lengths: list[int]
    ) -> int:
        if self._naps is None:
            return int(self._engine.batch_transfer_sync_read(endpoint, targets, sources, lengths))
        batch = self._engine.batch_transfer_async_read(endpoint, targets, sources, lengths)
        if not batch:
            return -1
        started, num_bytes = time.perf_counter(), sum(lengths)
        time.sleep(self._naps.seconds_for(num_bytes))
        woken = time.perf_counter()
        status = int(self._engine.get_batch_transfer_status([batch]))
        self._naps.learn(num_bytes, woken - started, time.perf_counter() - woken)
        return status


def _is_vacant(endpoint: str) -> bool:
    """Of a port on this host. Connecting would make a live peer log a broken handshake."""
    try:
        socket.create_server(("127.0.0.1", int(endpoint.rpartition(":")[2]))).close()
    except OSError:
        return False
    return True
