"""Pieces of a cache as tables of addresses.

A snapshot of 100,000 tokens lies in thousands of pieces. A tensor for each would cost tens of
milliseconds of the GIL, which the model's thread needs in order to launch its kernels.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

WORD = 8
Table = NDArray[np.int64]


class Runs(NamedTuple):
    """Columns, with one entry for each run of consecutive units of a region.

    A unit is one token's row, or one head's state. A run's units lie back to back.
    """

    region: Table
    first_unit: Table
    address: Table
    num_units: Table
    unit_bytes: Table

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]] | Table) -> "Runs":
        return cls(*np.asarray(rows, np.int64).reshape(-1, len(cls._fields)).T)


def copy_units(table: Table, device: torch.device) -> None:
    """On the current stream. Each row is a source, a target, units, bytes, and both strides."""
    if not len(table):
        return
    if device.type == "cuda":
        from kv_transfer.worker.kernels import copy

        copy(table, device)
        return
    for source, target, num_units, num_bytes, source_stride, target_stride in table.tolist():
        words = host_words(source, num_units, num_bytes, source_stride)
        host_words(target, num_units, num_bytes, target_stride)[:] = words


def host_words(address: int, num_units: int, num_bytes: int, stride: int) -> NDArray[np.uint64]:
    """Host memory as [unit, word]. The caller keeps it alive."""
    interface = {
        "data": (address, False),
        "shape": (num_units, num_bytes // WORD),
        "strides": (stride, WORD),
        "typestr": "<u8",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
