import pytest

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Hello
from router.request_checks import MAX_CHECKPOINTS, check_request
from router.workers.fleet import Fleet, WorkerHandle

CONTEXT = 1 << 20


@pytest.fixture
def fleet():
    fleet = Fleet()
    fleet.join(WorkerHandle("here:1", Hello(worker_id="w", max_tokens=CONTEXT), lambda _: None))
    return fleet


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"token_ids": [1], "checkpoints": range(3_000_000)}, "checkpoints"),
        ({"packed_token_ids": bytes(40_000_000)}, "maximum context length"),
        ({"token_ids": [1], "output_token_ids": range(CONTEXT)}, "maximum context length"),
        ({"token_ids": [1], "cache_salt": "s" * 5000}, "cache_salt"),
        ({"token_ids": [1], "sampling": {"stop_token_ids": range(129)}}, "stop_token_ids"),
        ({"token_ids": [1], "sampling": {"regex": "a" * 5_000_000}}, "grammar"),
    ],
)
def test_what_is_too_long_is_refused_by_its_length(fleet, fields, said):
    with pytest.raises(ValueError, match=said):
        check_request(pb.GenerateRequest(**fields), fleet)


def test_the_largest_request_that_fits_passes(fleet):
    prompt, checkpoints = bytes(4 * (CONTEXT - 1)), range(MAX_CHECKPOINTS)
    request = pb.GenerateRequest(packed_token_ids=prompt, checkpoints=checkpoints)
    assert check_request(request, fleet) is None
