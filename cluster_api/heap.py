"""Importing vLLM without the garbage collector, which would take a third of the time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def permanent_objects() -> Iterator[None]:
    """What exists at the end is never looked at again, so a forked child does not copy it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
