import os
import subprocess
import sys

import pytest

from kv_transfer.kinds import ROWS
from kv_transfer.slices import Spread, Strand

pytestmark = pytest.mark.engine


def random_bytes(*shape, seed=0):
    import torch

    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.manual_seed(seed))


def runs_of(spans):
    """Each span is a region, a first unit and bytes as [unit, byte]."""
    from kv_transfer.worker.runs import Runs

    return Runs.of([(region, first, data.data_ptr(), *data.shape) for region, first, data in spans])


def row_checksums(spans, tokens, *spread):
    from kv_transfer.worker import checksums

    strand = Strand(ROWS, Spread(*spread), ())
    return checksums.row_checksums(runs_of(spans), strand, tokens, spans[0][2].device)()


def state_checksums(spans, key):
    from kv_transfer.worker import checksums

    return checksums.state_checksums(runs_of(spans), key, spans[0][2].device)()


def test_row_checksums_do_not_depend_on_pages():
    rows, tokens = random_bytes(200, 48), range(64, 264)
    paged = [(3, 64, rows[:70]), (3, 134, rows[70:])]
    whole = row_checksums([(3, 64, rows)], tokens)
    assert len(whole) == 4
    assert row_checksums(paged, tokens).tolist() == whole.tolist()


@pytest.mark.parametrize("interleave", [1, 3, 64, 96])
def test_the_checksums_of_all_shares_add_up_to_those_of_undivided_rows(interleave):
    rows, tokens = random_bytes(600, 48), range(64, 600)
    total = 0
    for share in range(4):
        own = [token for token in range(600) if token // interleave % 4 == share]
        first = sum(token < tokens.start for token in own)
        total += row_checksums([(3, first, rows[own[first:]])], tokens, 4, interleave, share)
    assert total.tolist() == row_checksums([(3, 64, rows[64:])], tokens).tolist()


def test_a_flipped_bit_a_swap_or_another_layer_shows_in_its_own_chunk():
    rows, tokens = random_bytes(192, 48), range(192)
    expected = row_checksums([(0, 0, rows)], tokens)
    flipped, swapped = rows.clone(), rows.clone()
    flipped[70, 47] ^= 0x80
    swapped[[130, 131]] = rows[[131, 130]]

    def changed(span):
        return (row_checksums([span], tokens) != expected).tolist()

    assert changed((0, 0, flipped)) == [False, True, False]
    assert changed((0, 0, swapped)) == [False, False, True]
    assert changed((1, 0, rows)) == [True, True, True]


def test_a_state_does_not_pass_under_another_key():
    spans = [(0, 4, random_bytes(3, 64)), (1, 4, random_bytes(3, 640))]
    assert (state_checksums(spans, b"a" * 16) != state_checksums(spans, b"b" * 16)).all()


def compare_kernel_with_reference():
    import numpy as np
    import torch

    from kv_transfer.worker.checksums import add_up_on_host
    from kv_transfer.worker.kernels import add_up, copy, load

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    load(device)
    on_host = [random_bytes(9, 1152), random_bytes(3, 4104, seed=1)]
    on_device = [data.to(device) for data in on_host]

    def table(first, second):
        dealt = first.data_ptr(), 9, 144, 5 << 32, 0, 2, 3, 6
        return np.array([dealt, (second.data_ptr(), 3, 513, 7, 6, 0, 1, 0)])

    for group, count in (1, 27), (4, 7):
        totals = add_up(table(*on_device), group, count, device)()
        assert totals.numpy().tobytes() == add_up_on_host(table(*on_host), group, count).tobytes()

    target = torch.zeros(12, 4200, dtype=torch.uint8, device=device)
    expected = target.clone()
    expected[:9, 8:72], expected[9:, :4104] = on_device[0][:, 16:80], on_device[1]
    narrow = on_device[0].data_ptr() + 16, target.data_ptr() + 8, 9, 64, 1152, 4200
    wide = on_device[1].data_ptr(), target[9].data_ptr(), 3, 4104, 4104, 4200
    copy(np.array([narrow, wide]), device)
    assert torch.equal(target, expected)


def test_the_gpu_kernel_equals_the_reference():
    """Without a GPU, in Triton's interpreter, which must be chosen before Triton is imported."""
    from k3_cpu.plugin import has_gpu

    environment = {**os.environ, "TRITON_INTERPRET": "0" if has_gpu() else "1"}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


def test_no_argument_makes_a_second_form_of_a_kernel():
    """A transfer's thread would load that form, and could spoil the model's launchers."""
    from kv_transfer.worker import kernels

    for kernel in (kernels._add_unit, kernels._copy_unit):
        specialized = {each.name for each in kernel.params if not each.do_not_specialize}
        assert specialized <= {"table", "totals", "BLOCK"}


if __name__ == "__main__":
    compare_kernel_with_reference()
