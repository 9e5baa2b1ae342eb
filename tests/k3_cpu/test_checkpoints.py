import json
from dataclasses import replace

from safetensors import deserialize

from k3_cpu.checkpoints.shapes import SHAPES
from k3_cpu.checkpoints.store import is_seeded_checkpoint, write_checkpoint

TINY = replace(SHAPES["k3-mini"], hidden=64, num_heads=1, num_experts=4)


def tensors_in(folder):
    return {
        name: tensor
        for path in folder.glob("*.safetensors")
        for name, tensor in deserialize(path.read_bytes())
    }


def test_weights_follow_from_the_seed(tmp_path):
    first, again, other = (
        tensors_in(write_checkpoint(tmp_path / name, TINY, seed))
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert first == again
    assert first["lm_head.weight"] != other["lm_head.weight"]


def test_a_packed_checkpoint_has_the_released_names_and_shapes(tmp_path):
    folder = write_checkpoint(tmp_path / "m", replace(TINY, has_vision=True, is_packed=True))
    tensors, at = tensors_in(folder), "language_model.model.layers.1.block_sparse_moe.experts.0.w1"
    assert tensors[f"{at}.weight_packed"]["shape"] == [128, 64]
    assert tensors[f"{at}.weight_scale"]["shape"] == [128, 4]
    assert json.loads((folder / "config.json").read_text())["model_type"] == "kimi_k3"


def test_a_folder_with_other_code_is_not_trusted(tmp_path):
    folder = write_checkpoint(tmp_path / "m", TINY)
    assert is_seeded_checkpoint(folder)
    (folder / "modeling.py").write_text("print('hello')")
    assert not is_seeded_checkpoint(folder)


def test_the_deep_checkpoints_have_k3s_own_order_of_layers():
    for name in ("k3-rank", "k3-tall"):
        layers = SHAPES[name].config()["linear_attn_config"]
        assert layers["full_attn_layers"] == [*range(4, 93, 4), 93]
        assert len(layers["kda_layers"]) == 69
