"""The `torch.ops._C` operators that vLLM's CPU runner calls and its CUDA wheel leaves out.

Signatures follow `vllm/_cpu_ops.py`. `slots` maps a batch row to the runner's per-request row,
and `starts` holds each batch row's first token. Outputs are written in place.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _spans(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each batch row's slot, first token and end token."""
    edges = starts.tolist()
    return zip(slots.tolist(), edges, edges[1:], strict=False)


def init_cpu_memory_env(nodes: list[int]) -> None:
    """NUMA binding is left to the operator's `numactl`."""


def gather_block_table_cpu(
    table: Tensor, output: Tensor, slots: Tensor, num_blocks: Tensor, num_rows: int
) -> None:
    source, target, counts = table.numpy(), output.numpy(), num_blocks.numpy()
    for row, slot in enumerate(slots.tolist()):
        target[row, : counts[slot]] = source[slot, : counts[slot]]


def compute_slot_mapping_cpu(
    table: Tensor,
    mapping: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    target = mapping.numpy()
    target[:] = padding
    if enabled:
        owners = np.repeat(slots.numpy(), np.diff(starts.numpy()[: len(slots) + 1]))
        columns, offsets = np.divmod(positions.numpy()[: len(owners)], block_size)
        blocks = table.numpy()[owners, columns].astype(np.int64)
        target[: len(owners)] = blocks * block_size + offsets


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    slots: Tensor,
    starts: Tensor,
    all_tokens: Tensor,
    prefill_lens: Tensor,
    num_computed: Tensor,
) -> None:
    tokens, lengths, computed = all_tokens.numpy(), prefill_lens.numpy(), num_computed.numpy()
    for slot, start, end in _spans(slots, starts):
        if computed[slot] < lengths[slot]:
            stop = computed[slot] + end - start
            input_ids.numpy()[start:end] = tokens[slot, computed[slot] : stop]
            if stop < lengths[slot]:
                next_tokens.numpy()[..., slot] = tokens[slot, stop]


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, starts: Tensor, slots: Tensor, num_computed: Tensor, all_tokens: Tensor
) -> Tensor:
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for slot, start, end in _spans(slots, starts):
        first = int(num_computed[slot]) + 1
        following = all_tokens[slot, first : first + end - start]
        targets[start : start + len(following)] = following
    return targets


def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    edges = starts.numpy()[: len(slots) + 1]
    counts, computed = np.diff(edges), num_computed.numpy()[slots.numpy()]
    seq_lens.numpy()[: len(slots)] = computed + counts
    seq_lens.numpy()[len(slots) :] = 0
    positions.numpy()[: edges[-1]] = np.arange(edges[-1]) + np.repeat(computed - edges[:-1], counts)


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    *no_drafts: object,
) -> Tensor:
    rows = slots.numpy()
    last = starts.numpy()[1 : len(rows) + 1].astype(np.int64) - 1
    decoding = seq_lens.numpy()[: len(rows)] > prefill_lens.numpy()[rows]
    input_ids.numpy()[last[decoding]] = last_sampled.numpy().reshape(-1)[rows[decoding]]
    return torch.from_numpy(last)


def post_update_cpu(
    slots: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    output_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    all_tokens: Tensor,
    total_lens: Tensor,
) -> None:
    lengths = total_lens.numpy()
    counts = [0] * len(slots) if starts is None else np.diff(starts.numpy()).tolist()
    rows = zip(slots.tolist(), sampled.tolist(), num_sampled.tolist(), strict=True)
    for row, (slot, tokens, num_tokens) in enumerate(rows):
        if slot < 0:
            continue
        for token in tokens[:num_tokens]:
            last_sampled.numpy()[slot] = token
            all_tokens.numpy()[slot, lengths[slot]] = token
            lengths[slot] += 1
            if output_counts is not None:
                output_counts.numpy()[slot, token] += 1
        num_computed.numpy()[slot] += counts[row] - num_rejected.numpy()[row]


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Noise depends on seed and position alone, so a request samples alike on any worker."""
    scores = logits.float().numpy()
    sampled = scores.argmax(axis=1)
    for row, slot in enumerate(slots.tolist()):
        temperature = temperatures.numpy()[slot]
        if slot >= 0 and temperature != 0:
            key = np.array([seeds.numpy()[slot], positions.numpy()[row]]).astype(np.uint64)
            noise = np.random.Generator(np.random.Philox(key=key)).gumbel(size=scores.shape[1])
            scale = temperature if apply_temperature else 1.0
            sampled[row] = (scores[row] / scale + noise).argmax()
    return torch.from_numpy(sampled)


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biases: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    restores_stops: Tensor,
    stop_ids: Tensor,
    check_all_masked: bool,
) -> None:
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if count := int(num_allowed[slot]):
            allowed = allowed_ids[slot, :count].long()
            kept = row[allowed]
            row.fill_(-torch.inf)
            row[allowed] = kept
        if count := int(num_biases[slot]):
            row[bias_ids[slot, :count].long()] += biases[slot, :count]
        if (count := int(num_stops[slot])) and position + 1 < min_lens[slot]:
            stops = stop_ids[slot, :count].long()
            kept = row[stops]
            row[stops] = -torch.inf
            # A finished grammar allows only a stop, which then outranks `min_tokens`.
            if check_all_masked and restores_stops[slot] and row.max() == -torch.inf:
                row[stops] = kept


OPERATORS = (
    init_cpu_memory_env,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    get_prompt_logprobs_token_ids_cpu,
    prepare_pos_seq_lens_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gumbel_sample_cpu,
    apply_logit_bias_cpu,
)


def install_operators() -> None:
    for operator in OPERATORS:
        setattr(torch.ops._C, operator.__name__, operator)
