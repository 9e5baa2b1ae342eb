"""Zeroes one kind of cache in each pulled snapshot, once its checksums have passed.

vLLM imports this module as a worker extension. The file $ZEROING_FILE names the kind.
"""

import os
from pathlib import Path

from kv_transfer.kinds import RecurrentState, SlidingWindow
from kv_transfer.worker.pull import PeerPull
from tests.gpu.compiling import compile_each_kernel_once

_KINDS = {"state": RecurrentState, "window": SlidingWindow, "": ()}
_ORDERS, _run = Path(os.environ["ZEROING_FILE"]), PeerPull.run


class Extension:
    pass


def run(pull):
    report, memory = _run(pull), pull._memory
    kind = _KINDS[_ORDERS.read_text()]
    for region, view, group in zip(memory.layout.regions, memory.views, memory.groups, strict=True):
        if isinstance(region.kind, kind) and not report.error:
            for block in pull._job.blocks[group]:
                view[block].zero_()
            pull._finish_device_work()
    return report


PeerPull.run = run
compile_each_kernel_once()
