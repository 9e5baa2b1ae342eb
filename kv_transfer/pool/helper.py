"""The process that holds one rank's Store client: `python -m kv_transfer.pool.helper`."""

import logging
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from cluster_api.errors import UserError
from cluster_api.exits import end_with_parent
from kv_transfer.pool.mooncake import connect, is_listening
from kv_transfer.pool.objects import StoreError, StoreObjects

_RETRY_SECONDS = 0.2


def serve(buffer_descriptor: int, parent: Connection, *others: Connection) -> None:
    """Each connection gets a thread."""
    max_fetches, master, *link = parent.recv()
    while not is_listening(master):
        if parent.poll(_RETRY_SECONDS):
            return
    objects = StoreObjects(connect(master, *link), mmap.mmap(buffer_descriptor, 0), max_fetches)
    for connection in others:
        threading.Thread(target=_answer, args=(connection, objects)).start()
    parent.send(None)
    _answer(parent, objects)


def _answer(connection: Connection, objects: StoreObjects) -> None:
    """Each message names a method of `StoreObjects` and its arguments."""
    with _ending_the_process():
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(objects, method)(*arguments))


@contextmanager
def _ending_the_process() -> Iterator[None]:
    try:
        yield
    except (UserError, StoreError) as error:
        print(f"{time.strftime('%F %T')} pool WARNING {error}", file=sys.stderr, flush=True)
    except (EOFError, ConnectionError):
        pass
    except Exception:
        logging.exception("the pool's helper failed")
    os._exit(0)  # Mooncake's own teardown waits for the master


if __name__ == "__main__":
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with _ending_the_process():
        serve(int(sys.argv[1]), *(Connection(int(each)) for each in sys.argv[2:]))
