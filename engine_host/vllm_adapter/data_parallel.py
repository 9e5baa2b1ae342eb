"""Data-parallel ranks: each is a worker of its own, but their experts make them step together.

While any rank has a request, all run a wave of steps, the idle ones with a dummy batch. A rank
starts a wave by setting a key in the group's store, on which the others wait.
"""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ReduceOp, all_reduce
from vllm.distributed.utils import create_tcp_store

from cluster_api.errors import UserError

_JOIN_TIMEOUT = timedelta(minutes=30)
# Idle ranks meet this often, so that they notice one that has died.
_MEET_SECONDS = 1.0


class DataParallelGroup:
    """Owns this rank's place in the waves. The engine's thread calls it; `listen` has its own.

    Every rank meets the others equally often. Make it before the engine: vLLM finds its process
    groups through the same store.
    """

    def __init__(self, parallel: Any) -> None:
        if not parallel.data_parallel_external_lb:
            raise UserError("data_parallel_size needs --data-parallel-rank: each rank is a worker")
        self.address = parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port
        self._is_leader = parallel.data_parallel_rank == 0
        self._store = self._open_store(self._is_leader)
        if self._is_leader:
            self._store.set("name", f"group-{secrets.token_hex(4)}")
        self.name: str = self._store.get("name").decode()
        parallel._coord_store_port, parallel.data_parallel_rank_local = self.address[1], 0
        self._group = parallel.stateless_init_dp_group()
        self._steps_per_meeting: int = parallel.dp_sync_interval
        self._num_steps_left = self._num_waves = self._num_waves_called = 0
        self._met_at = time.monotonic()
        self.is_draining = self.is_leaving = False
        self.is_any_draining = self.are_all_leaving = False

    def listen(self, on_wave: Callable[[], None]) -> None:
        threading.Thread(target=self._listen, args=(on_wave,), daemon=True).start()

    @property
    def is_due(self) -> bool:
        """Whether the others are waiting for this rank, or it is time to meet them."""
        is_called = self._num_waves_called > self._num_waves
        is_time = time.monotonic() - self._met_at > _MEET_SECONDS
        return self._num_steps_left > 0 or is_called or is_time

    def before_step(self, has_requests: bool) -> bool:
        """Whether this rank must now run exactly one forward pass. If not, it must run none."""
        if not self._num_steps_left:
            if not (has_requests or self.is_due):
                return False
            self._store.set(f"wave/{self._num_waves}", "")
            self._num_waves += 1
            self._meet(has_requests)
            if self._is_leader:
                self._store.delete_key(f"wave/{self._num_waves - 64}")
        return self._num_steps_left > 0

    def after_step(self, has_requests: bool) -> None:
        self._num_steps_left -= 1
        if not self._num_steps_left:
            self._meet(has_requests)

    def _meet(self, has_requests: bool) -> None:
        is_draining = self.is_draining or self.is_leaving
        flags = torch.tensor([has_requests, is_draining, not self.is_leaving], dtype=torch.int32)
        try:
            all_reduce(flags, ReduceOp.MAX, group=self._group)
        except RuntimeError as error:
            raise UserError("another data-parallel rank has died") from error
        is_needed, self.is_any_draining, is_any_staying = map(bool, flags.tolist())
        self.are_all_leaving, self._met_at = not is_any_staying, time.monotonic()
        self._num_steps_left = self._steps_per_meeting if is_needed else 0

    def _listen(self, on_wave: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the next meeting fails too
            store = self._open_store(is_server=False)
            while True:
                wave = max(self._num_waves, self._num_waves_called)
                store.wait([f"wave/{wave}"], timedelta(days=1))
                self._num_waves_called = wave + 1
                on_wave()

    def _open_store(self, is_server: bool) -> Any:
        host, port = self.address
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server(self.address, family=family) if is_server else None
        except OSError as error:
            raise UserError(
                f"--data-parallel-rpc-port {port} on {host}: {error.strerror}"
            ) from None
        options = {"world_size": -1, "wait_for_workers": False, "timeout": _JOIN_TIMEOUT}
        return create_tcp_store(host, port, listener, is_master=is_server, **options)
