from cluster_api.config import Config
from decode_worker.profile import DECODE, fit_to_cluster
from prefill_worker.profile import PREFILL


def test_a_decode_worker_takes_a_prefill_workers_steps_only_where_there_is_none():
    alone = Config(prefill={"count": 0})
    assert fit_to_cluster(DECODE, alone).gpu_flags[0] == PREFILL.gpu_flags[0]
    assert fit_to_cluster(DECODE, alone).role == "decode"
    assert fit_to_cluster(DECODE, Config()) == DECODE
    assert fit_to_cluster(PREFILL, alone) == PREFILL
