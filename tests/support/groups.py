"""Fixtures that last for one group of tests. Engines kept for the whole run would fill memory."""

from contextlib import ExitStack

_stack, _kept = ExitStack(), {}


def for_group(open_it):
    """Enters `open_it()` on its first use in a group, and gives the same value until its end."""
    name = open_it.__module__, open_it.__qualname__
    if name not in _kept:
        _kept[name] = _stack.enter_context(open_it())
    return _kept[name]


def end_group():
    _kept.clear()
    _stack.close()
