"""What is refused from a configuration alone, and which GPUs the CPU plugin leaves alone."""

import json
import sys
from types import SimpleNamespace

import pytest

from baton.launch.gpus import are_peers
from baton.launch.model_checks import missing_on_cpu, unknown_cache_kind
from k3_cpu import plugin
from k3_cpu.checkpoints.families import FAMILIES
from k3_cpu.checkpoints.shapes import SHAPES
from k3_cpu.checkpoints.vision import wrap_config
from tests.support.cluster import baton, free_port

K3 = SHAPES["k3-mini"].config()
MODELS = {"k3": K3, "wrapped": wrap_config(K3), "k3.1": K3 | {"dsa_config": {"index_topk": 2048}}}
MODELS |= {name: family.config() for name, family in FAMILIES.items()}
UNKNOWN = {
    "chunked local attention": {"text_config": {"attention_chunk_size": 8192}},
    "cross-attention": {"is_encoder_decoder": True},
    "compressed attention": {"compress_ratios": [0, 4, 128]},
    "layers of type 'conv'": {"layer_types": ["conv", "full_attention"]},
    "layers of type 'invented'": {"layers_block_type": ["mamba", "invented"]},
    "a recurrent state other than": {"model_type": "jamba", "mamba_d_state": 16},
    "a recurrent state other": {"layer_types": ["linear_attention", "full_attention"]},
}


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_that_moves_is_known(name):
    assert unknown_cache_kind(MODELS[name]) is None
    assert (missing_on_cpu(MODELS[name]) is None) == (name in ("k3", "window-mini"))


@pytest.mark.parametrize("kind", UNKNOWN)
def test_any_other_kind_is_named(kind):
    assert unknown_cache_kind(UNKNOWN[kind]).startswith(kind)


@pytest.mark.engine
def test_the_commands_refuse_in_one_line_from_a_folder_without_weights(tmp_path):
    def diagnosis(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        run = baton("doctor", f"--model={tmp_path}", "--json")
        (failed,) = (check for check in json.loads(run.stdout)["checks"] if not check["ok"])
        assert (run.returncode, failed["name"]) == (1, "model")
        return failed["detail"]

    assert diagnosis(UNKNOWN["cross-attention"]).startswith("unknown cache kind")
    if not plugin.has_gpu():
        said = diagnosis({"model_type": "gpt2", "activation_function": "gelu_new"})
        assert said.endswith("needs a GPU: a CPU cannot run the activation gelu_new")
        run = baton("up", f"--model={tmp_path}", f"--port={free_port()}")
        assert run.returncode == 1 and run.stderr.count("\n") == 1 and said in run.stderr


@pytest.mark.parametrize(("handles", "hidden"), [(8, False), (0, False), (8, True)])
def test_the_cpu_plugin_stands_aside_for_amd_gpus(monkeypatch, handles, hidden):
    library = SimpleNamespace(amdsmi_get_processor_handles=lambda: range(handles))
    library.amdsmi_init = library.amdsmi_shut_down = lambda: None
    monkeypatch.setitem(sys.modules, "amdsmi", library)
    monkeypatch.setattr(plugin, "_count_nvidia_gpus", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "" if hidden else "0")
    counters = plugin.count_gpus, plugin.count_amd_gpus
    try:
        for counter in counters:
            counter.cache_clear()
        is_usable = handles > 0 and not hidden
        assert (plugin.select_platform() is None) == is_usable
        assert are_peers(["0"]) != is_usable  # NVLink's transport is NVIDIA's
    finally:
        for counter in counters:
            counter.cache_clear()
