"""Copies that are given as tables of addresses."""

from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray

from kv_transfer.layout import Table
from kv_transfer.worker.runs import WORD

REVERSED = [1, 0, 2, 3, 5, 4]
"""The order of a table's columns that makes its copies go the other way."""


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
