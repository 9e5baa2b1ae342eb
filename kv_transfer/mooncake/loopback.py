"""Mooncake's listening sockets, which it gives no way to configure."""

import contextlib
import os
import socket
import struct
from collections.abc import Callable

_SHORT_WAIT = struct.pack("ll", 0, 5000)  # a timeval of 5 ms


def confine_listeners(host: str) -> None:
    """If `host` is loopback, make this process's wildcard listeners answer on loopback alone.

    Mooncake listens on every interface, whatever host it is given.
    """
    if host not in ("localhost", "::1") and not host.startswith("127."):
        return
    # Linux before 5.7 keeps this option for root.
    _set_on_listeners(lambda name: name[0] in ("0.0.0.0", "::"), socket.SO_BINDTODEVICE, b"lo")


def hasten_listener(port: int) -> None:
    """From its next `accept` on, the thread that listens on `port` notices a stop at once."""
    _set_on_listeners(lambda name: name[1] == port, socket.SO_RCVTIMEO, _SHORT_WAIT)


def _set_on_listeners(
    is_wanted: Callable[[tuple[str, int]], bool], option: int, value: bytes
) -> None:
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # descriptors come and go
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as copy:
                is_listener = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                address = copy.getsockname()
                if is_listener and isinstance(address, tuple) and is_wanted(address):
                    copy.setsockopt(socket.SOL_SOCKET, option, value)
