"""A real `baton store`, and ways to look into it."""

import socket
from contextlib import contextmanager, suppress

from kv_transfer.pool.master import MasterView
from tests.support.cluster import HOST, component, free_port, wait_for


def free_store_address():
    while True:
        port = free_port()
        with (
            suppress(OSError),
            socket.create_server((HOST, port + 1)),
            socket.create_server((HOST, port + 2)),
        ):
            return f"{HOST}:{port}"


@contextmanager
def running_store(folder, address, *arguments, name="store"):
    """Waits until its memory is lent."""
    log = folder / f"{name}.log"
    log.unlink(missing_ok=True)
    with component(folder, name, "store", f"--port={address.split(':')[1]}", *arguments) as child:
        wait_for(lambda: child.has_exited or "lending" in log.read_text(), 60, "the store")
        assert not child.has_exited, log.read_text()
        yield child


def names_in(address, key=b""):
    """Of the objects that end at `key`, without the labels of turns, or of all."""
    names = MasterView(address).list_names()
    at_key = (name for name in names if name.split("/")[-2] == key.hex() and "." not in name)
    return list(at_key) if key else names
