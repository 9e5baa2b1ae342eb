"""The flags that the comparison gives to engines on a GPU."""

import json

import pytest

from benchmarks.compare.flags import BATON, COLOCATED, CONNECTORS, gpu_flags
from benchmarks.compare.sizes import read_sizes


def options(tuning, *overrides):
    flags = dict(flag.split("=", 1) for flag in gpu_flags(read_sizes("gpu", [*overrides]), tuning))
    return flags, json.loads(flags["--compilation-config"])["cudagraph_capture_sizes"]


@pytest.mark.parametrize("tuning", [COLOCATED, CONNECTORS])
def test_a_rivals_whole_step_has_a_graph(tuning):
    flags, graphs = options(tuning)
    assert int(flags["--max-num-batched-tokens"]) == max(graphs)


@pytest.mark.parametrize("size", ["loads=6,48", "streams=48", "delayed_streams=47"])
def test_every_request_of_a_part_has_a_slot_and_a_graph(size):
    flags, graphs = options(BATON, size)
    assert flags["--max-num-seqs"] == "48" and 48 in graphs


def test_plain_flags_are_the_same_for_all():
    assert options(COLOCATED, "tuned_flags=false") == options(BATON, "tuned_flags=false")
