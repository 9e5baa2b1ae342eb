"""What the comparison gives to the engines of vLLM's own disaggregated stack."""

import json
from types import SimpleNamespace

import pytest

from benchmarks.compare.connectors import Connectors
from benchmarks.compare.sizes import read_sizes
from benchmarks.compare.systems import Setup
from cluster_api.errors import UserError

HANDOFF, STORE, OFFLOAD = "MooncakeConnector", "MooncakeStoreConnector", "OffloadingConnector"
METRICS = """
vllm:mooncake_bytes_transferred_sum 1
vllm:mooncake_store_operation_bytes_total{operation="save_put"} 10
vllm:mooncake_store_operation_bytes_total{operation="load_get"} 20
vllm:kv_offload_store_bytes_total 100
vllm:kv_offload_load_bytes_total 200
vllm:kv_offload_total_bytes_total{transfer_type="GPU_to_CPU"} 100
"""


class Recorded(Connectors):
    """Starts no process."""

    def __init__(self, setup, protocol):
        super().__init__("connectors", setup, True, protocol)
        self.environments, self.connectors = {}, {}

    def spawn(self, name, command, **environment):
        self.environments[name] = environment
        for flag, _, value in (part.partition("=") for part in command):
            if flag == "--kv-transfer-config":
                config = json.loads(value)
                children = config["kv_connector_extra_config"].get("connectors", [config])
                self.connectors[name] = {
                    child["kv_connector"]: child["kv_connector_extra_config"] for child in children
                }

    async def await_answer(self, url):
        pass

    async def read_metrics(self):
        return {"engine": METRICS}


@pytest.fixture
def start(tmp_path, monkeypatch):
    async def run(*overrides, protocol="nvlink_intra", has_gpu=True):
        monkeypatch.setattr("benchmarks.compare.systems.has_gpu", lambda: has_gpu)
        files = SimpleNamespace(folder=tmp_path, engine_flags=list)
        system = Recorded(Setup(read_sizes("gpu", list(overrides)), files, tmp_path), protocol)
        await system.start()
        return system

    return run


@pytest.mark.parametrize("store", ["mooncake", "offload", "none"])
@pytest.mark.parametrize("protocol", ["tcp", "nvlink_intra"])
async def test_tcp_is_forced_only_where_handoffs_are_meant_to_use_it(start, store, protocol):
    system = await start(f"connectors_store={store}", protocol=protocol)
    for engine in ("prefill-0", "decode-0"):
        assert system.connectors[engine][HANDOFF] == {"mooncake_protocol": protocol}
        assert ("MC_FORCE_TCP" in system.environments[engine]) == (protocol == "tcp")
        assert ("MC_INTRANODE_NVLINK" in system.environments[engine]) == (protocol != "tcp")


@pytest.mark.parametrize(
    ("overrides", "has_gpu", "prefill", "decode", "store_bytes"),
    [
        (["connectors_store=mooncake"], True, [HANDOFF, STORE], [HANDOFF, STORE], 30),
        (["connectors_store=offload"], True, [HANDOFF, OFFLOAD], [HANDOFF], 300),
        (["connectors_store=offload"], False, [HANDOFF], [HANDOFF], 0),
        (["connectors_store=offload", "store_bytes=0"], True, [HANDOFF], [HANDOFF], 0),
        (["connectors_store=none"], True, [HANDOFF], [HANDOFF], 0),
    ],
)
async def test_only_the_chosen_store_is_started_and_counted(
    start, overrides, has_gpu, prefill, decode, store_bytes
):
    system = await start(*overrides, has_gpu=has_gpu)
    assert [list(each) for each in system.connectors.values()] == [prefill, decode]
    assert ("master" in system.environments) == (STORE in prefill)
    assert ("MOONCAKE_CONFIG_PATH" in system.environments["decode-0"]) == (STORE in decode)
    counts = await system.count()
    assert (counts["store_bytes"], counts["moved_bytes"]) == (store_bytes, store_bytes + 1)


async def test_prefill_engines_share_all_the_host_memory_and_both_roles_one_layout(start):
    system = await start("connectors_store=offload", "num_prefill=2", "store_bytes=2GiB")
    lent = [each.get(OFFLOAD, {}).get("cpu_bytes_to_use") for each in system.connectors.values()]
    assert lent == [3 << 30, 3 << 30, None]
    layouts = {system.environments[name]["VLLM_KV_CACHE_LAYOUT"] for name in system.connectors}
    assert layouts == {"LBHNC"}


def test_an_unknown_store_is_refused():
    with pytest.raises(UserError, match=r"--size connectors_store: .*'offload'"):
        read_sizes("gpu", ["connectors_store=disk"])
