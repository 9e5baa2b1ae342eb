"""KDA's recurrence, a token at a time and in chunks.

For each head, with state S of shape [value, key] and a log-decay g for each key channel:

    S <- S exp(g);   S <- S + beta (v - S k) k^T;   output = S q
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Log-decay is at least -5 a token, so exp() of half a chunk's sum stays well inside fp32.
CHUNK_TOKENS = 16


def delta_step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """Advance a batch of sequences by one token each. Mutates `state` [batch, head, v, k]."""
    state.mul_(log_decay.exp()[..., None, :])
    recalled = (k[..., None, :] @ state.mT).squeeze(-2)
    state.addcmul_((beta[..., None] * (v - recalled))[..., None], k[..., None, :])
    return (q[..., None, :] @ state.mT).squeeze(-2)


def delta_chunks(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """Advance one sequence by all its tokens [token, head, channel]. Mutates `state`.

    Within a chunk the writes depend on each other through a triangular system, which is solved
    for all chunks at once. Only the state passes from one chunk to the next.
    """
    num_tokens = len(q)
    q, k, v, log_decay, beta = map(_in_chunks, (q, k, v, log_decay, beta[..., None]))
    total = log_decay.cumsum(dim=-2)
    middle = total[..., CHUNK_TOKENS // 2, None, :]
    later = (total - middle).exp()
    q_later, k_later, k_earlier = q * later, k * later, k / later
    interference = (beta * (k_later @ k_earlier.mT)).tril(-1)
    visible = (q_later @ k_earlier.mT).tril()
    mixing = torch.linalg.solve_triangular(
        interference, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    from_start = middle.exp()
    writes, erases = mixing @ v, mixing @ (k_later * from_start)
    queries = q_later * from_start
    k_to_end = k_earlier * later[..., -1:, :]
    chunk_decay = total[..., -1:, :].exp()

    outputs = torch.empty_like(v)
    for chunk in range(len(q)):
        written = torch.baddbmm(writes[chunk], erases[chunk], state.mT, alpha=-1)
        torch.baddbmm(visible[chunk] @ written, queries[chunk], state.mT, out=outputs[chunk])
        state.mul_(chunk_decay[chunk]).baddbmm_(written.mT, k_to_end[chunk])
    return outputs.transpose(1, 2).flatten(0, 1)[:num_tokens]


def _in_chunks(x: Tensor) -> Tensor:
    """[token, head, c] to [chunk, head, token, c]. Zero padding neither decays nor writes."""
    x = pad(x, (0, 0, 0, 0, 0, -len(x) % CHUNK_TOKENS))
    return x.view(-1, CHUNK_TOKENS, *x.shape[1:]).transpose(1, 2).contiguous()
