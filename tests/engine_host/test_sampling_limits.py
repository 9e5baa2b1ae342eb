import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from cluster_api.sampling import MAX_COUNTS

RUNNERS = Path(find_spec("vllm").origin).parent / "v1/worker"
TABLES = {
    "ALLOWED_TOKEN_IDS": "allowed_token_ids",
    "LOGIT_BIAS_TOKENS": "logit_bias",
    "STOP_TOKEN_IDS": "stop_token_ids",
}


@pytest.mark.parametrize("files", ["gpu/sample/*.py", "cpu/*.py"])
def test_every_count_that_a_runner_refuses_is_checked_before_it(files):
    source = "".join(path.read_text() for path in RUNNERS.glob(files))
    widths = dict(re.findall(r"^MAX_NUM_(\w+) = (\d+)", source, re.MULTILINE))
    assert {TABLES[name]: int(width) for name, width in widths.items()} == MAX_COUNTS
    assert set(re.findall(r"Too many ([\w ]+):", source)) == {
        *("allowed token IDs", "logit bias tokens", "stop tokens"),
        *("bad words", "total bad word tokens", "logprob_token_ids"),  # vLLM checks these itself
    }
