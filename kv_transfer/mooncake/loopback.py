"""Mooncake listens on every interface, whatever host it is given."""

import contextlib
import os
import socket


def confine_listeners(host: str) -> None:
    """If `host` is loopback, make this process's wildcard listeners answer on loopback alone."""
    if host not in ("localhost", "::1") and not host.startswith("127."):
        return
    for name in os.listdir("/proc/self/fd"):
        # Descriptors come and go, and Linux before 5.7 keeps this option for root.
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as copy:
                is_listener = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_listener and copy.getsockname()[:1] in (("0.0.0.0",), ("::",)):
                    copy.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
