"""Each kind of cache through a handoff, and again with its bytes zeroed after their checksums.

See checks.py for the settings. Of these models, a CPU runs only the one with a sliding window.
"""

import json

import pytest

from k3_cpu.checkpoints.draft import DRAFTED_IDS
from k3_cpu.checkpoints.store import ensure_checkpoint
from k3_cpu.checkpoints.window_draft import DRAFT_WINDOW_TOKENS
from tests.gpu.checks import MARKS, NEEDS_GPU, verify
from tests.gpu.fleet import Fleet
from tests.support.answers import complete, prompt_of
from tests.support.cluster import wait_for

pytestmark = MARKS


@pytest.mark.parametrize(
    ("name", "kind", "flags"),
    [
        pytest.param("gdn", "state", ["--gdn-prefill-backend=triton"], marks=NEEDS_GPU, id="gdn"),
        pytest.param("mamba2", "state", [], marks=NEEDS_GPU, id="mamba2"),
        pytest.param("window", "window", [], id="window"),
    ],
)
def test_model(tmp_path, name, kind, flags):
    with Fleet(tmp_path, name, f"{name}-mini") as fleet:
        fleet.serve(fleet.start_pair("one", "one", *flags))
        failed = verify(fleet, name)
        fleet.zero(kind)
        when_zeroed = verify(fleet, f"{name} with each {kind} zeroed, which must fail")
        assert not failed
        assert any(path == "disaggregated" and "off by" in why for path, _, why in when_zeroed)


@NEEDS_GPU
def test_draft(tmp_path):
    """A draft's cache changes no answer, so `baton verify` cannot miss it. Acceptance does."""
    draft = {"model": str(ensure_checkpoint("k3-mini-dspark-window")), "method": "dspark"}
    draft |= {"num_speculative_tokens": 3, "attention_backend": "FLASH_ATTN"}
    with Fleet(tmp_path, "draft", "k3-mini") as fleet:
        fleet.serve(fleet.start_pair("one", "one", f"--speculative-config={json.dumps(draft)}"))
        failed = verify(fleet, "K3 with a sliding-window draft")
        local, moved = (accepted_share(fleet, route) for route in ("local", "disaggregated"))
        fleet.zero("window")
        zeroed = accepted_share(fleet, "disaggregated")
        fleet.say(f"drafts accepted: {local:.0%} locally, {moved:.0%} moved, {zeroed:.0%} zeroed")
        assert not failed
        assert min(local, moved) > 0.6 > 0.1 > zeroed


def accepted_share(fleet, route):
    def counts():
        kinds = "accepted", "draft"
        return [fleet.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in kinds]

    before, forced = counts(), {DRAFTED_IDS[0]: 100}
    complete(fleet, prompt_of(4 * DRAFT_WINDOW_TOKENS), route, max_tokens=48, logit_bias=forced)
    wait_for(lambda: counts()[1] - before[1] >= 30, what="the drafts to be counted")
    accepted, drafted = (now - then for now, then in zip(counts(), before, strict=True))
    return accepted / drafted
