"""Seeded weights, scaled so that a wrong KDA state or MLA row changes the output.

Two things are built in rather than drawn, through hidden channels that only the embedding writes:

- Channel 0 is always positive, and the output layer uses it to keep answers printable.
- The next channels rank the experts for each token, with wide gaps. A drawn router has near ties,
  where rounding alone picks another expert, and two correct runs would then disagree.
"""

import math
import zlib
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from k3_cpu.checkpoints.shapes import CONVOLUTION_TAPS, HEAD_DIM, LATENT_DIM, SHARED_KEY_DIM, Shape
from k3_cpu.checkpoints.vocabulary import END_OF_MESSAGE, PRINTABLE_IDS, control_id

Array = NDArray[np.float32]
Tensors = Iterator[tuple[str, Array | NDArray[np.uint8]]]

_QUANTILES = np.array([NormalDist().inv_cdf((i + 0.5) / 256) for i in range(256)], np.float32)
_FP4_RMS = 2.93


class SeededWeights:
    def __init__(self, shape: Shape, seed: int) -> None:
        self.shape, self.seed = shape, seed
        self._num_reserved = 1 + shape.num_experts

    def normal(self, name: str, *size: int, std: float = 1.0) -> Array:
        return (_QUANTILES * np.float32(std))[self._bytes(name, *size)]

    def linear(self, name: str, inputs: int, outputs: int, gain: float = 1.0) -> tuple[str, Array]:
        return f"{name}.weight", self.normal(name, outputs, inputs, std=gain * inputs**-0.5)

    def ends(self) -> Tensors:
        """Everything outside the layers."""
        embedding, head = self.embedding_and_head()
        yield embedding
        yield from self._residual_attention("model.output_attn_res")
        yield self.norm("model.norm", self.shape.hidden)
        yield head

    def embedding_and_head(self) -> Tensors:
        hidden, num_experts = self.shape.hidden, self.shape.num_experts
        vocab_size = self.shape.vocab_size
        embedding = self.normal("embedding", vocab_size, hidden)
        embedding[:, 0] = 4.0
        ranks = self.normal("ranks", vocab_size, num_experts).argsort(axis=1, kind="stable")
        embedding[:, 1 : self._num_reserved] = 4.0 * ranks / num_experts - 2.0
        yield "model.embed_tokens.weight", embedding
        name, head = self.linear("lm_head", hidden, vocab_size, gain=2.0)
        head[:, 0] = -12.0
        head[[*PRINTABLE_IDS, control_id(END_OF_MESSAGE)], 0] = 0.0
        yield name, head

    def layer(self, index: int) -> Tensors:
        shape, at = self.shape, f"model.layers.{index}"
        yield self.norm(f"{at}.input_layernorm", shape.hidden)
        yield self.norm(f"{at}.post_attention_layernorm", shape.hidden)
        yield from self._residual_attention(f"{at}.self_attention_res")
        yield from self._residual_attention(f"{at}.mlp_res")
        yield from (self._mla if shape.is_mla(index) else self._kda)(f"{at}.self_attn")
        if index == 0:
            yield from self.mlp(f"{at}.mlp", shape.dense_width)
        else:
            yield from self._moe(f"{at}.block_sparse_moe")

    def _bytes(self, name: str, *size: int) -> NDArray[np.uint8]:
        """From the raw bit stream, which NumPy keeps stable across versions."""
        count = int(np.prod(size))
        bits = np.random.PCG64([self.seed, zlib.crc32(name.encode())]).random_raw(-(-count // 8))
        return bits.view(np.uint8)[:count].reshape(size)

    def _expert(self, name: str, inputs: int, outputs: int) -> Tensors:
        if not self.shape.is_packed:
            yield self.linear(name, inputs, outputs)
            return
        # MXFP4: two 4-bit floats a byte, and a power of two for each 32, stored with a bias of 127.
        yield f"{name}.weight_packed", self._bytes(name, outputs, inputs // 2)
        exponent = 127 + math.floor(math.log2(inputs**-0.5 / _FP4_RMS))
        spread = self._bytes(f"{name}.scale", outputs, inputs // 32) & np.uint8(1)
        yield f"{name}.weight_scale", spread + np.uint8(exponent)

    def writer(self, name: str, inputs: int, gain: float) -> tuple[str, Array]:
        """A projection into the residual stream, which leaves the reserved channels alone."""
        name, weight = self.linear(name, inputs, self.shape.hidden, gain)
        weight[: self._num_reserved] = 0.0
        return name, weight

    def norm(self, name: str, width: int) -> tuple[str, Array]:
        weight = 1 + self.normal(name, width, std=0.1)
        weight[: self._num_reserved] = 1.0
        return f"{name}.weight", weight

    def _residual_attention(self, at: str) -> Tensors:
        yield self.norm(f"{at}_norm", self.shape.hidden)
        yield self.linear(f"{at}_proj", self.shape.hidden, 1, gain=0.3)

    def _kda(self, at: str) -> Tensors:
        hidden, heads = self.shape.hidden, self.shape.num_heads
        width = heads * HEAD_DIM
        for part in "qkv":
            yield self.linear(f"{at}.{part}_proj", hidden, width)
            name = f"{at}.{part}_conv1d.weight"
            yield name, self.normal(name, width, 1, CONVOLUTION_TAPS, std=0.5)
        yield self.linear(f"{at}.g_proj", hidden, width)
        yield self.linear(f"{at}.b_proj", hidden, heads)
        yield self.linear(f"{at}.f_a_proj", hidden, HEAD_DIM)
        yield self.linear(f"{at}.f_b_proj", HEAD_DIM, width)
        yield f"{at}.A_log", self.normal(f"{at}.A_log", heads, std=0.1)
        # Channels remember from one token to many thousands.
        yield f"{at}.dt_bias", self.normal(f"{at}.dt_bias", width, std=2.5) - np.float32(6)
        yield self.norm(f"{at}.o_norm", HEAD_DIM)
        yield self.writer(f"{at}.o_proj", width, gain=1.2)

    def _mla(self, at: str) -> Tensors:
        yield from self.latent_attention(at)
        yield self.linear(f"{at}.g_proj", self.shape.hidden, self.shape.num_heads * HEAD_DIM)

    def latent_attention(self, at: str) -> Tensors:
        hidden, heads, rank = self.shape.hidden, self.shape.num_heads, self.shape.query_rank
        yield self.linear(f"{at}.q_a_proj", hidden, rank)
        yield self.norm(f"{at}.q_a_layernorm", rank)
        # Sharp attention: a flat softmax would average distant rows away.
        yield self.linear(f"{at}.q_b_proj", rank, heads * (HEAD_DIM + SHARED_KEY_DIM), gain=3.0)
        yield self.linear(f"{at}.kv_a_proj_with_mqa", hidden, LATENT_DIM + SHARED_KEY_DIM)
        yield self.norm(f"{at}.kv_a_layernorm", LATENT_DIM)
        yield self.linear(f"{at}.kv_b_proj", LATENT_DIM, heads * 2 * HEAD_DIM)
        yield self.writer(f"{at}.o_proj", heads * HEAD_DIM, gain=2.5)

    def mlp(self, at: str, width: int) -> Tensors:
        yield self.linear(f"{at}.gate_proj", self.shape.hidden, width)
        yield self.linear(f"{at}.up_proj", self.shape.hidden, width)
        yield self.writer(f"{at}.down_proj", width, gain=0.6)

    def _moe(self, at: str) -> Tensors:
        shape = self.shape
        latent, width = shape.expert_latent, shape.expert_width
        order = self.normal(f"{at}.gate", shape.num_experts).argsort(kind="stable")
        gate = np.zeros((shape.num_experts, shape.hidden), np.float32)
        gate[np.arange(shape.num_experts), 1 + order] = 1.0
        yield f"{at}.gate.weight", gate
        bias = np.zeros(shape.num_experts, np.float32)
        bias[order[:2]] = (2.0, -2.0)  # one expert always, one never: the bias makes no new tie
        yield f"{at}.gate.e_score_correction_bias", bias
        yield self.linear(f"{at}.routed_expert_down_proj", shape.hidden, latent)
        for expert in range(shape.num_experts):
            yield from self._expert(f"{at}.experts.{expert}.w1", latent, width)
            yield from self._expert(f"{at}.experts.{expert}.w3", latent, width)
            yield from self._expert(f"{at}.experts.{expert}.w2", width, latent)
        yield self.norm(f"{at}.routed_expert_norm", latent)
        yield self.writer(f"{at}.routed_expert_up_proj", latent, gain=0.3)
        yield from self.mlp(f"{at}.shared_experts", 2 * width)
