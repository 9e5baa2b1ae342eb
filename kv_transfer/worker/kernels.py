"""Checksums and copies as one Triton launch each, however many layers and pages there are.

Each kernel has exactly one compiled form, which `load` loads. Triton gives all its launchers one
module name, so two threads that load kernels at once can be handed each other's launcher. A
transfer's thread must therefore never load one while the model's thread may.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Callable, Iterator

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_transfer.layout import Table

_BLOCK_WORDS = 256
_MAX_SPANS = 32768  # a grid's second axis ends at 65,535


@triton.jit
def _odd_weights(counters):
    mixed = (counters.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return (mixed ^ (mixed >> 31)) | 1


@triton.jit(do_not_specialize=["group"])
def _add_unit(table, totals, group, BLOCK: tl.constexpr):
    unit, span = tl.program_id(0).to(tl.int64), table + 8 * tl.program_id(1)
    if unit < tl.load(span + 1):
        num_words = tl.load(span + 2)
        words = tl.load(span).to(tl.pointer_type(tl.uint64)) + unit * num_words
        sums, start = tl.zeros([BLOCK], tl.uint64), num_words * 0
        while start < num_words:
            at = start + tl.arange(0, BLOCK)
            sums += tl.load(words + at, mask=at < num_words, other=0) * _odd_weights(at)
            start += BLOCK
        offset = unit + (tl.load(span + 5) + unit) // tl.load(span + 6) * tl.load(span + 7)
        total = tl.sum(sums) * _odd_weights(tl.load(span + 3) + offset)
        slot = (tl.load(span + 4) + offset) // group
        tl.atomic_add(totals + slot, total.to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit
def _copy_unit(table, BLOCK: tl.constexpr):
    unit, run = tl.program_id(0).to(tl.int64), table + 6 * tl.program_id(1)
    if unit < tl.load(run + 2):
        num_words = tl.load(run + 3) // 8
        source = (tl.load(run) + unit * tl.load(run + 4)).to(tl.pointer_type(tl.uint64))
        target = (tl.load(run + 1) + unit * tl.load(run + 5)).to(tl.pointer_type(tl.uint64))
        start = num_words * 0
        while start < num_words:
            at = start + tl.arange(0, BLOCK)
            tl.store(target + at, tl.load(source + at, mask=at < num_words), mask=at < num_words)
            start += BLOCK


def load(device: torch.device) -> None:
    """On the model's thread, before any transfer. It launches each kernel on a run of no units."""
    add_up(np.array([[0, 0, 0, 0, 0, 0, 1, 0]], np.int64), 1, 1, device)()
    copy(np.zeros((1, 6), np.int64), device)


def add_up(table: Table, group: int, num_totals: int, device: torch.device) -> Callable[[], Tensor]:
    """See `checksums.add_up_on_host`. Only a call of the result waits for the current stream."""
    totals = torch.zeros(num_totals, dtype=torch.int64, device=device)
    for part in _parts(table, device):
        grid = int(table[:, 1].max(initial=1)), len(part)
        _add_unit[grid](part, totals, group, _BLOCK_WORDS, num_warps=1)
    if device.type != "cuda":  # Triton's interpreter
        return lambda: totals
    on_host, copied = totals.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def finish() -> Tensor:
        copied.synchronize()
        return on_host

    return finish


def copy(table: Table, device: torch.device) -> None:
    """See `copies.copy_units`."""
    for part in _parts(table, device):
        grid = int(table[:, 2].max(initial=1)), len(part)
        _copy_unit[grid](part, _BLOCK_WORDS, num_warps=1)


def _parts(table: Table, device: torch.device) -> Iterator[Tensor]:
    yield from torch.from_numpy(table).contiguous().to(device, non_blocking=True).split(_MAX_SPANS)
