"""Real Mooncake peers in other processes, each of which offers memory filled with one byte."""

import subprocess
import sys
from contextlib import contextmanager

from kv_transfer.worker.reads import Read
from tests.support.cluster import HOST

WINDOW = 1 << 16
_PEER = f"""
import ctypes, sys
from cluster_api.config.transfer import TransferConfig
from kv_transfer.mooncake.loopback import confine_listeners
from kv_transfer.mooncake.transport import MooncakeTransport
memory = ctypes.create_string_buffer(bytes([int(sys.argv[1])]) * {WINDOW})
transport = MooncakeTransport(TransferConfig(), "{HOST}")
transport.register(ctypes.addressof(memory), {WINDOW})
confine_listeners("{HOST}")
print("at", transport.endpoint, ctypes.addressof(memory), flush=True)
sys.stdin.read()
"""


@contextmanager
def peer_starter(num_bytes):
    """Yields a function that starts one. Its `read` asks for the first `num_bytes`."""
    peers = []

    def start(byte):
        command, pipe = [sys.executable, "-c", _PEER, str(byte)], subprocess.PIPE
        peers.append(peer := subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
        _, endpoint, address = next(line for line in peer.stdout if line.startswith("at ")).split()
        peer.read = Read.of_range(endpoint, int(address), num_bytes)
        return peer

    try:
        yield start
    finally:
        for peer in peers:
            peer.kill()
            peer.communicate()
