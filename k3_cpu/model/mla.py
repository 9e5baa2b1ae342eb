"""Gated multi-head latent attention over the paged latent cache. K3 rotates nothing."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec

from k3_cpu.model.layers import Linear, RmsNorm, project
from k3_cpu.runtime.batch import BatchBackend, Sequence, current_batch
from k3_cpu.runtime.interleave import Interleave, merge_partial_attention

# Up to this many queries, attending in latent space is cheaper than expanding the history.
_MAX_LATENT_QUERIES = 96


class LatentAttention(nn.Module, AttentionLayerBase):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        hidden, eps = config.hidden_size, config.rms_norm_eps
        heads = config.num_attention_heads // vllm_config.parallel_config.tensor_parallel_size
        self.prefix, self.num_heads, self.interleave = prefix, heads, Interleave.of(vllm_config)
        self.latent_dim, self.shared_dim = config.kv_lora_rank, config.qk_rope_head_dim
        self.key_dim, self.value_dim = config.qk_nope_head_dim, config.v_head_dim
        self.scale = (self.key_dim + self.shared_dim) ** -0.5
        self.q_a_proj = Linear(hidden, config.q_lora_rank)
        self.q_a_layernorm = RmsNorm(config.q_lora_rank, eps)
        self.q_b_proj = Linear(config.q_lora_rank, heads * (self.key_dim + self.shared_dim))
        self.kv_a_proj_with_mqa = Linear(hidden, self.latent_dim + self.shared_dim)
        self.kv_a_layernorm = RmsNorm(self.latent_dim, eps)
        self.kv_b_proj = Linear(self.latent_dim, heads * (self.key_dim + self.value_dim))
        self.g_proj = Linear(hidden, heads * self.value_dim)
        self.o_proj = Linear(heads * self.value_dim, hidden)
        vllm_config.compilation_config.static_forward_context[prefix] = self

    def get_attn_backend(self) -> type[BatchBackend]:
        return BatchBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        if vllm_config.cache_config.cache_dtype != "auto":
            raise ValueError("--kv-cache-dtype must be auto on a CPU")
        return FullAttentionManager.layer_config(
            MLAAttentionSpec(
                block_size=vllm_config.cache_config.block_size,
                num_kv_heads=1,
                max_tp_shards=1,
                head_size=self.latent_dim + self.shared_dim,
                dtype=vllm_config.model_config.dtype,
            )
        )

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache.squeeze(1)  # [block, token, latent | shared key]

    def forward(self, x: Tensor) -> Tensor:
        batch = current_batch(self.prefix)
        if batch is None:
            return x
        queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) * self.scale
        queries = queries.view(len(x), self.num_heads, -1).transpose(0, 1)
        latent, shared = self.kv_a_proj_with_mqa(x).split([self.latent_dim, self.shared_dim], -1)
        rows = torch.cat([self.kv_a_layernorm(latent), shared], dim=-1)
        is_own, block_size = self.interleave.holds(batch.slot_mapping), self.kv_cache.shape[1]
        slots = self.interleave.rows(batch.slot_mapping[is_own])
        self.kv_cache[slots // block_size, slots % block_size] = rows[is_own]

        mixed = x.new_empty(self.num_heads, len(x), self.value_dim)
        short = []
        for sequence in batch.sequences:
            if sequence.length - sequence.num_past <= _MAX_LATENT_QUERIES:
                short.append(sequence)
            else:
                own = sequence.tokens
                mixed[:, own] = self._attend_expanded(sequence, queries[:, own], rows[own])
        if short:
            own_rows = [row for s in short for row in range(s.tokens.start, s.tokens.stop)]
            mixed[:, own_rows] = self._attend_latent(short, queries[:, own_rows])

        gated = mixed.transpose(0, 1).flatten(1) * self.g_proj(x).sigmoid()
        output: Tensor = tensor_model_parallel_all_reduce(self.o_proj(gated))
        return output

    def _pages(self, sequence: Sequence) -> Iterator[Tensor]:
        """Views of this rank's rows. The rest of the last page may hold anything, NaN included."""
        num_rows, block_size = self.interleave.num_rows(sequence.length), self.kv_cache.shape[1]
        for index, block in enumerate(sequence.blocks):
            yield self.kv_cache[block, : num_rows - index * block_size]

    def _history(self, sequence: Sequence) -> Iterator[Tensor]:
        """Every rank's rows before this step, a block at a time. Their order does not matter."""
        num_ranks = self.interleave.num_ranks
        span = self.kv_cache.shape[1] * num_ranks
        for start in range(0, sequence.num_past, span):
            num_tokens = min(span, sequence.num_past - start)
            counts = [self.interleave.num_rows(num_tokens, rank) for rank in range(num_ranks)]
            page = self.kv_cache[sequence.blocks[start // span], : counts[0]]
            if num_ranks > 1:
                pages = get_dcp_group().all_gather(page[None].contiguous(), dim=0)
                page = torch.cat([each[:count] for each, count in zip(pages, counts, strict=True)])
            yield page

    def _attend_latent(self, sequences: list[Sequence], queries: Tensor) -> Tensor:
        """Fold the key projection into the queries, and attend to cached rows as they are."""
        weights = self.kv_b_proj.weight.view(self.num_heads, -1, self.latent_dim)
        to_key, to_value = weights[:, : self.key_dim], weights[:, self.key_dim :]
        own, shared = queries.split([self.key_dim, self.shared_dim], dim=-1)
        folded = torch.cat([own @ to_key, shared], dim=-1)
        counts = [sequence.length - sequence.num_past for sequence in sequences]
        is_spread = self.interleave.num_ranks > 1
        if is_spread:
            folded = get_dcp_group().all_gather(folded, dim=0)
        results, log_sums = [], []
        for sequence, query in zip(sequences, folded.split(counts, dim=1), strict=True):
            count, pages = query.shape[1], list(self._pages(sequence))
            flat = query.flatten(0, 1)
            scores = torch.cat([flat @ page.T for page in pages], dim=-1)
            if count > 1:
                new = self.interleave.positions(sequence.num_past, sequence.length)
                is_future = new > torch.arange(sequence.num_past, sequence.length)[:, None]
                latest = scores.unflatten(0, (-1, count))[..., scores.shape[1] - len(new) :]
                latest.masked_fill_(is_future, -torch.inf)
            shares = scores.softmax(dim=-1).split([len(page) for page in pages], dim=-1)
            total = flat.new_zeros(len(flat), self.latent_dim)
            for share, page in zip(shares, pages, strict=True):
                total.addmm_(share, page[:, : self.latent_dim])
            results.append(total.view(len(query), count, -1))
            if is_spread:
                log_sums.append(scores.float().logsumexp(dim=-1).view(len(query), count, 1))
        mixed = torch.cat(results, dim=1)
        if is_spread:
            mixed = merge_partial_attention(mixed, torch.cat(log_sums, dim=1))
        return mixed @ to_value.mT

    def _attend_expanded(self, sequence: Sequence, queries: Tensor, own_rows: Tensor) -> Tensor:
        """Attend a page at a time and merge the softmaxes, so memory does not grow with history."""
        queries = queries.contiguous()
        mixed, log_sum = self._attend_rows(queries, own_rows, causal=True)
        for page in self._history(sequence):
            more, more_log_sum = self._attend_rows(queries, page, causal=False)
            mixed = torch.lerp(mixed, more, torch.sigmoid(more_log_sum - log_sum))
            log_sum = torch.logaddexp(log_sum, more_log_sum)
        return mixed

    def _attend_rows(self, queries: Tensor, rows: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        expanded = self.kv_b_proj(rows[:, : self.latent_dim]).view(len(rows), self.num_heads, -1)
        keys, values = expanded.transpose(0, 1).split([self.key_dim, self.value_dim], dim=-1)
        keys = torch.cat([keys, rows[:, self.latent_dim :].expand(self.num_heads, -1, -1)], dim=-1)
        future = torch.full((len(rows), len(rows)), -torch.inf).triu_(1) if causal else None
        mixed, log_sums = [], []
        for query, key, value in zip(queries, keys, values.mT.contiguous(), strict=True):
            scores = project(query, key)
            if future is not None:
                scores += future
            peak = scores.amax(dim=-1, keepdim=True)
            total = scores.sub_(peak).exp_().sum(dim=-1, keepdim=True)
            mixed.append(project(scores, value) / total)
            log_sums.append(peak + total.log())
        return torch.stack(mixed), torch.stack(log_sums)
