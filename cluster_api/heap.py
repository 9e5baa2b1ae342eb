"""Keeping the garbage collector out of the way."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

_STEPS_BETWEEN_COUNTS = 100
_GROWTH = 1.25


@contextmanager
def permanent_objects() -> Iterator[None]:
    """For importing vLLM, of which the collector would take a third of the time.

    What exists at the end is never looked at again, so a forked child does not copy it.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_seldom() -> None:
    """By default a collection begins at 700 new objects, which one batch of tokens exceeds."""
    gc.freeze()
    gc.set_threshold(20_000)


def short_collections() -> Iterator[None]:
    """Step it several times a second, on a loop that must not stall.

    Each connection's wait makes new objects, and one collection of them all takes 15 ms at 512
    workers. A step takes only the newest. The older ones wait until the heap has grown.
    """
    num_blocks = sys.getallocatedblocks()
    for step in count(1):
        if step % _STEPS_BETWEEN_COUNTS == 0 and sys.getallocatedblocks() > _GROWTH * num_blocks:
            gc.collect()
            num_blocks = sys.getallocatedblocks()
        else:
            gc.collect(0)
        yield
