"""The checksums of `checksums.py` as one Triton launch, however many layers and pages there are."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_WORDS = 256
_MAX_SPANS = 32768  # a grid's second axis ends at 65,535


@triton.jit
def _odd_weights(counters):
    mixed = (counters.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return (mixed ^ (mixed >> 31)) | 1


@triton.jit
def _add_unit(table, totals, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    unit, span = tl.program_id(0).to(tl.int64), table + 5 * tl.program_id(1)
    if unit < tl.load(span + 1):
        num_words = tl.load(span + 2)
        words = tl.load(span).to(tl.pointer_type(tl.uint64)) + unit * num_words
        sums, start = tl.zeros([BLOCK], tl.uint64), num_words * 0
        while start < num_words:
            at = start + tl.arange(0, BLOCK)
            sums += tl.load(words + at, mask=at < num_words, other=0) * _odd_weights(at)
            start += BLOCK
        total = tl.sum(sums) * _odd_weights(tl.load(span + 3) + unit)
        slot = (tl.load(span + 4) + unit) // GROUP
        tl.atomic_add(totals + slot, total.to(tl.int64, bitcast=True), sem="relaxed")


def add_up(spans: Sequence[tuple[Tensor, int, int]], group: int, num_totals: int) -> Tensor:
    """Each span is its bytes, its first unit's place, and that unit's number among all units.

    Every `group` consecutive numbers share a total.
    """
    device = spans[0][0].device
    rows = [(data.data_ptr(), len(data), data.shape[1] // 8, *rest) for data, *rest in spans]
    table = torch.tensor(rows, dtype=torch.int64).to(device, non_blocking=True)
    totals = torch.zeros(num_totals, dtype=torch.int64, device=device)
    for part in table.split(_MAX_SPANS):
        grid = max(row[1] for row in rows), len(part)
        _add_unit[grid](part, totals, group, _BLOCK_WORDS, num_warps=1)
    return totals.cpu()
