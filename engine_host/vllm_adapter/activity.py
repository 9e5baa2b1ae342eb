"""Lets an engine see the work of ranks in other processes, and of its data-parallel peers.

A step waits for the slowest of them, which may compile a kernel for minutes. Each rank counts in a
shared store whenever it finds itself at work.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.distributed.utils import create_tcp_store
from vllm.utils.network_utils import get_ip

from engine_host.watchdog import SAMPLE_SECONDS, watch_work

_KEY = "work"

Address = tuple[str, int]


def open_store(parallel: Any) -> tuple[Any, Address]:
    """For an engine without data-parallel peers. It serves for as long as it is referred to."""
    is_local = parallel.nnodes == 1 and parallel.distributed_executor_backend == "mp"
    host = "127.0.0.1" if is_local else get_ip()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    address = host, listener.getsockname()[1]
    options = {"is_master": True, "world_size": -1, "wait_for_workers": False}
    return create_tcp_store(*address, listener, **options), address


def count_work(rank: Any, address: Address) -> None:
    """Runs in each rank, on the model's thread."""
    store = create_tcp_store(*address)
    _in_background(watch_work, threading.get_ident(), partial(store.add, _KEY, 1))


def listen_for_work(address: Address, on_work: Callable[[], None]) -> None:
    _in_background(_listen, create_tcp_store(*address), on_work)


def _listen(store: Any, on_work: Callable[[], None]) -> None:
    seen = 0
    while True:
        time.sleep(SAMPLE_SECONDS)
        if seen != (seen := store.add(_KEY, 0)):
            on_work()


def _in_background(loop: Callable[..., None], *arguments: Any) -> None:
    def run() -> None:
        with contextlib.suppress(RuntimeError):  # the store has ended with its engine
            loop(*arguments)

    threading.Thread(target=run, name="baton-activity", daemon=True).start()
