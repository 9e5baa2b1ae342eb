"""Kimi Delta Attention over the recurrent and convolution state in vLLM's cache."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateDtypeCalculator,
    MambaStateShapeCalculator,
    is_conv_state_dim_first,
)
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from k3_cpu.model.delta_rule import delta_chunks, delta_step
from k3_cpu.model.layers import Linear, RmsNorm, Weight, parameter
from k3_cpu.runtime.batch import STATE_WRITES, BatchBackend, Sequence, current_batch

# Prefill's temporaries stay in the processor's cache at this length.
_SPAN_TOKENS = 128


def state_shapes(vllm_config: VllmConfig) -> tuple[tuple[int, ...], ...]:
    kda = vllm_config.model_config.hf_text_config.linear_attn_config
    return tuple(
        MambaStateShapeCalculator.kda_state_shape(
            vllm_config.parallel_config.tensor_parallel_size,
            kda["num_heads"],
            kda["head_dim"],
            conv_kernel_size=kda["short_conv_kernel_size"],
        )
    )


def state_dtypes(vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
    dtype, cache = vllm_config.model_config.dtype, vllm_config.cache_config
    return tuple(MambaStateDtypeCalculator.kda_state_dtype(dtype, cache.mamba_cache_dtype))


class KdaBackend(BatchBackend):
    @classmethod
    def is_ssm(cls) -> bool:
        return True


class DeltaAttention(nn.Module, MambaBase):
    kv_cache: tuple[Tensor, Tensor]

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        kda, hidden = config.linear_attn_config, config.hidden_size
        self.prefix = prefix
        self._shapes, self._dtypes = state_shapes(vllm_config), state_dtypes(vllm_config)
        self.num_heads, self.head_dim, _ = self._shapes[1]
        self.min_log_decay = kda["gate_lower_bound"]
        width, taps = self.num_heads * self.head_dim, kda["short_conv_kernel_size"]
        self.q_proj, self.k_proj, self.v_proj, self.g_proj = (
            Linear(hidden, width) for _ in range(4)
        )
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            Weight(width, 1, taps, dtype=torch.float32) for _ in range(3)
        )
        self.f_a_proj, self.f_b_proj = Linear(hidden, self.head_dim), Linear(self.head_dim, width)
        self.b_proj = Linear(hidden, self.num_heads)
        self.A_log = parameter(self.num_heads, dtype=torch.float32)
        self.dt_bias = parameter(width, dtype=torch.float32)
        self.o_norm = RmsNorm(self.head_dim, eps=1e-5)
        self.o_proj = Linear(width, hidden)
        self._taps: Tensor | None = None
        vllm_config.compilation_config.static_forward_context[prefix] = self

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum.GDN_ATTN

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self._dtypes

    def get_attn_backend(self) -> type[KdaBackend]:
        return KdaBackend

    def forward(self, x: Tensor) -> Tensor:
        batch = current_batch(self.prefix)
        if batch is None:
            return x
        heads = (len(x), self.num_heads, self.head_dim)
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], dim=-1)
        forget = (self.f_b_proj(self.f_a_proj(x)).float() + self.dt_bias).view(heads)
        log_decay = self.min_log_decay * torch.sigmoid(self.A_log.exp()[:, None] * forget)
        beta = self.b_proj(x).float().sigmoid()

        mixed = torch.empty(heads, dtype=torch.float32)
        steps = []
        for sequence in batch.sequences:
            if sequence.num_past == 0:
                for state in self.kv_cache:
                    state[sequence.blocks[-1]].zero_()
            if sequence.length - sequence.num_past == 1:
                steps.append(sequence)
            else:
                self._prefill(sequence, qkv, log_decay, beta, mixed)
        if steps:
            self._decode(steps, qkv, log_decay, beta, mixed)

        gated = self.o_norm(mixed.to(x.dtype)) * self.g_proj(x).view(heads).sigmoid()
        output: Tensor = tensor_model_parallel_all_reduce(self.o_proj(gated.flatten(1)))
        return output

    def _prefill(
        self, sequence: Sequence, qkv: Tensor, log_decay: Tensor, beta: Tensor, mixed: Tensor
    ) -> None:
        recent, recurrent = (state[sequence.blocks[-1]] for state in self._states())
        first, length = sequence.tokens.start, sequence.length - sequence.num_past
        writes = STATE_WRITES.get({}).get(sequence.blocks[-1], {})
        for start, stop in pairwise(sorted({*range(0, length, _SPAN_TOKENS), *writes, length})):
            span = slice(first + start, first + stop)
            window = torch.cat([recent, qkv[span]])
            recent.copy_(window[-len(recent) :])
            q, k, v = self._convolve(window)
            mixed[span] = delta_chunks(recurrent, q, k, v, log_decay[span], beta[span])
            if stop in writes:
                for state in self.kv_cache:
                    state[writes[stop]] = state[sequence.blocks[-1]]

    def _decode(
        self, steps: list[Sequence], qkv: Tensor, log_decay: Tensor, beta: Tensor, mixed: Tensor
    ) -> None:
        rows = torch.tensor([sequence.tokens.start for sequence in steps])
        blocks = torch.tensor([sequence.blocks[-1] for sequence in steps])
        recent, recurrent = self._states()
        window = torch.cat([recent[blocks], qkv[rows, None]], dim=1)
        recent[blocks] = window[:, 1:]
        q, k, v = (part[:, 0] for part in self._convolve(window))
        states = recurrent.index_select(0, blocks)
        mixed[rows] = delta_step(states, q, k, v, log_decay[rows], beta[rows])
        recurrent.index_copy_(0, blocks, states)

    def _states(self) -> tuple[Tensor, Tensor]:
        """The last inputs [block, tap, channel], and the recurrent state."""
        recent, recurrent = self.kv_cache
        return (recent.mT if is_conv_state_dim_first() else recent), recurrent

    def _convolve(self, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The short causal convolution of [..., token, channel], as normalised q, k and v."""
        if self._taps is None:
            filters = self.q_conv1d.weight, self.k_conv1d.weight, self.v_conv1d.weight
            self._taps = torch.cat(filters)[:, 0].T.contiguous()
        length = window.shape[-2] - len(self._taps) + 1
        total = window.narrow(-2, 0, length) * self._taps[0]
        for tap in range(1, len(self._taps)):
            total.addcmul_(window.narrow(-2, tap, length), self._taps[tap])
        q, k, v = silu(total).unflatten(-1, (3, self.num_heads, self.head_dim)).unbind(-3)
        return _unit(q) * self.head_dim**-0.5, _unit(k), v


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)
