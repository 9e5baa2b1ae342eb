"""The process that holds one rank's Store client: `python -m kv_transfer.pool.helper`."""

import mmap
import os
import signal
import sys
import time
from multiprocessing.connection import Connection

from cluster_api.errors import UserError
from cluster_api.exits import end_with_parent
from kv_transfer.pool.mooncake import connect, is_listening
from kv_transfer.pool.objects import StoreError, StoreObjects

_RETRY_SECONDS = 0.2


def serve(parent: Connection, buffer_descriptor: int) -> None:
    """Each message names a method of `StoreObjects` and its arguments."""
    master, *link = parent.recv()
    while not is_listening(master):
        if parent.poll(_RETRY_SECONDS):
            return
    objects = StoreObjects(connect(master, *link), mmap.mmap(buffer_descriptor, 0))
    parent.send(None)
    while True:
        method, arguments = parent.recv()
        parent.send(getattr(objects, method)(*arguments))


if __name__ == "__main__":
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
    except (UserError, StoreError) as error:
        print(f"{time.strftime('%F %T')} pool WARNING {error}", file=sys.stderr, flush=True)
    except (EOFError, ConnectionError):
        pass
    os._exit(0)  # Mooncake's own teardown waits for the master
