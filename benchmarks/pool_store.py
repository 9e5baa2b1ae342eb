"""What the pool's benchmarks share: a real `baton store`, and K3's shapes."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from baton.launch.ports import free_span
from kv_transfer.kinds import ROWS, STATE
from kv_transfer.layout import Layout, Region

HOST = "127.0.0.1"


def k3_layout(num_layers: int = 93) -> Layout:
    regions = []
    for layer in range(1, num_layers + 1):
        if layer % 4 == 0 or layer == 93:
            regions.append(Region(f"{layer}.latent", ROWS, "bfloat16", 1, 576 * 2))
        else:
            regions.append(Region(f"{layer}.conv", STATE, "bfloat16", 96, 3 * 3 * 128 * 2))
            regions.append(Region(f"{layer}.recurrent", STATE, "float32", 96, 128 * 128 * 4))
    return Layout(tuple(regions))


@contextmanager
def running_store(memory_bytes: int) -> Iterator[tuple[str, psutil.Process]]:
    """Its address and its process, once it has lent its memory."""
    port = free_span(HOST, 3, set())[0]
    command = [sys.executable, "-m", "baton", "store", f"--port={port}", f"--memory={memory_bytes}"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=subprocess.STDOUT, text=True) as store:
        try:
            assert store.stdout and any("lending" in line for line in store.stdout)
            threading.Thread(target=store.stdout.read, daemon=True).start()
            yield f"{HOST}:{port}", psutil.Process(store.pid)
        finally:
            store.kill()
