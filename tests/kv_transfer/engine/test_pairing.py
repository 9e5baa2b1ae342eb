"""What cannot be exact is refused by name, and what differs never shares a snapshot."""

from types import SimpleNamespace

import pytest

from cluster_api.errors import UserError
from kv_transfer.kinds import STATE
from kv_transfer.layout import fingerprint
from router.workers.fleet import describe_differences

pytestmark = pytest.mark.engine


def start_split_by(rig, field):
    from kv_transfer.vllm_adapter.regions import refuse_inexact_parallelism

    assert hasattr(rig.engine.vllm_config.parallel_config, field)
    refuse_inexact_parallelism(SimpleNamespace(parallel_config=SimpleNamespace(**{field: 2})))


def traits_with(rig, field):
    from copy import copy
    from dataclasses import replace

    import torch

    from kv_transfer.layout import Layout
    from kv_transfer.vllm_adapter.traits import engine_traits

    config, regions = copy(rig.engine.vllm_config), rig.memory.layout.regions
    config.model_config = copy(config.model_config)
    if field == "dtype":
        config.model_config.dtype = torch.bfloat16
    if field == "cache_dtype":
        regions = [each if each.kind == STATE else replace(each, dtype="fp8") for each in regions]
    if field == "cache_layout":
        regions = regions[:-1]
    weights_id = "fine-tuned" if field == "weights" else None
    return engine_traits(config, weights_id) | Layout(tuple(regions)).traits()


def test_prefill_context_parallelism_is_refused_by_name(rig):
    with pytest.raises(UserError, match="prefill_context_parallel_size"):
        rig.call(start_split_by, "prefill_context_parallel_size")


@pytest.mark.parametrize("field", ["dtype", "weights", "cache_dtype", "cache_layout"])
def test_workers_that_differ_are_told_in_what_and_name_their_pool_entries_apart(rig, field):
    ours, theirs = rig.call(traits_with, None), rig.call(traits_with, field)
    assert f"{field} is" in describe_differences(ours, theirs)
    assert fingerprint(ours) != fingerprint(theirs)
