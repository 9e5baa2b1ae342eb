"""Snapshots between layouts of ranks, on vLLM's own K3 kernels. See checks.py for the settings."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.chaos.streams import RecordedStream
from tests.gpu.checks import MARKS, assert_alike, verify
from tests.gpu.fleet import Fleet
from tests.support.answers import complete, fresh_salt, prompt_of
from tests.support.cluster import wait_for

pytestmark = MARKS
FORCED = {"logit_bias": {65: 100}}
CACHED = "baton_cached_tokens_total"


@pytest.mark.parametrize(
    ("prefill", "decode"), [("one", "dcp2"), ("pp2", "dcp2"), ("tp2ep", "dp2ep")]
)
def test_handoff(tmp_path, prefill, decode):
    """In the first, each rank reads for itself, as ranks on different machines do."""
    settings = [f"transfer.share_reads={prefill != 'one'}"]
    with Fleet(tmp_path, f"{prefill}-{decode}", settings=settings) as fleet:
        fleet.serve(fleet.start_pair(prefill, decode))
        assert not verify(fleet, f"{prefill} into {decode}")


def test_restart(tmp_path):
    """DCP2 into one rank, with a new router and the pool that a single rank left."""
    with Fleet(tmp_path, "restart") as fleet:
        writer, pair = fleet.start_worker("decode", "one"), fleet.start_pair("dcp2", "one")
        fleet.serve(writer)
        salt, history = fresh_salt(), prompt_of(1700)
        history += complete(fleet, history, "local", salt, **FORCED).tokens
        fleet.end(writer)

        fleet.serve(pair)
        turn = history + prompt_of(30)
        warm = complete(fleet, turn, "disaggregated", salt, **FORCED)
        num_pooled = wait_for(lambda: fleet.metric(CACHED, source="pool") or not warm.cached)
        fleet.say(f"after the restart, DCP2 resumed {warm.cached} of {len(history)} from the pool")
        failed = verify(fleet, "dcp2 into one")
        assert num_pooled == warm.cached == len(history) - 1
        assert_alike(fleet, warm, complete(fleet, turn, "local", **FORCED))
        assert not failed


def test_killed_rank(tmp_path):
    """DCP2 into DCP2. The stream goes on at the prefill worker."""
    prompt, stream, fields = prompt_of(300), RecordedStream(), {"max_tokens": 32, **FORCED}
    with ThreadPoolExecutor() as threads, Fleet(tmp_path, "killed") as fleet:
        prefill, decode = (fleet.start_worker(role, "dcp2") for role in ("prefill", "decode"))
        fleet.serve(prefill + decode)
        expected = threads.submit(complete, fleet, prompt, "local", **fields)
        failed = verify(fleet, "dcp2 into dcp2")
        expected = expected.result()

        rank = re.search(r"Worker_TP0\w* pid=(\d+)", decode[0][0].log.read_text())[1]
        body = {"model": fleet.model, "prompt": prompt, "temperature": 0, "logprobs": 0, **fields}
        reading = threads.submit(stream.read, fleet.http, body, "disaggregated")
        wait_for(lambda: len(stream.tokens) > 1 or reading.done(), 60)
        os.kill(int(rank), signal.SIGKILL)
        num_before = len(stream.tokens)
        reading.result()
        fleet.say(f"killed a rank after {num_before} tokens; the stream had {len(stream.tokens)}")
        assert not stream.error
        assert_alike(fleet, stream, expected)
        assert fleet.metric("baton_failovers_total") == 1
        assert not failed
