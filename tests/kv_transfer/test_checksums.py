import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.engine


def random_bytes(*shape, seed=0):
    import torch

    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.manual_seed(seed))


def test_row_checksums_do_not_depend_on_pages():
    from kv_transfer.checksums import Span, row_checksums

    rows, tokens = random_bytes(200, 48), range(64, 264)
    paged = [Span(3, 64, rows[:70]), Span(3, 134, rows[70:])]
    whole = row_checksums([Span(3, 64, rows)], tokens)
    assert len(whole) == 4
    assert row_checksums(paged, tokens).tolist() == whole.tolist()


def test_a_flipped_bit_a_swap_or_another_layer_shows_in_its_own_chunk():
    from kv_transfer.checksums import Span, row_checksums

    rows, tokens = random_bytes(192, 48), range(192)
    expected = row_checksums([Span(0, 0, rows)], tokens)
    flipped, swapped = rows.clone(), rows.clone()
    flipped[70, 47] ^= 0x80
    swapped[[130, 131]] = rows[[131, 130]]

    def changed(span):
        return (row_checksums([span], tokens) != expected).tolist()

    assert changed(Span(0, 0, flipped)) == [False, True, False]
    assert changed(Span(0, 0, swapped)) == [False, False, True]
    assert changed(Span(1, 0, rows)) == [True, True, True]


def test_a_state_does_not_pass_under_another_key():
    from kv_transfer.checksums import Span, state_checksums

    spans = [Span(0, 4, random_bytes(3, 64)), Span(1, 4, random_bytes(3, 640))]
    assert (state_checksums(spans, b"a" * 16) != state_checksums(spans, b"b" * 16)).all()


def compare_kernel_with_reference():
    import torch

    from kv_transfer.checksum_kernel import add_up
    from kv_transfer.checksums import add_up_on_host

    device = "cuda" if torch.cuda.is_available() else "cpu"
    spans = [(random_bytes(9, 1152), 5 << 32, 0), (random_bytes(3, 4104, seed=1), 7, 6)]
    for group, count in (1, 9), (4, 3):
        totals = add_up([(data.to(device), *rest) for data, *rest in spans], group, count)
        assert totals.numpy().tobytes() == add_up_on_host(spans, group, count).tobytes()


def test_the_gpu_kernel_equals_the_reference():
    """Without a GPU, in Triton's interpreter, which must be chosen before Triton is imported."""
    from k3_cpu.plugin import has_gpu

    environment = {**os.environ, "TRITON_INTERPRET": "0" if has_gpu() else "1"}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


if __name__ == "__main__":
    compare_kernel_with_reference()
