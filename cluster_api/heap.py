"""Keeping the garbage collector out of the way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
