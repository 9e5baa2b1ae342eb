"""Whether a step is faster from a graph, whose MLA is absorbed, or from vLLM's expanded path."""

from typing import NamedTuple

from engine_host.vllm_adapter.prompt_graphs.padding import Indices

# Multiplications for each head, with K3's latent of 512 + 64 and its heads of 128 + 64.
_ABSORBED_PAIR = 576 + 512
_EXPANDED_PAIR = 192 + 128
_EXPANDED_ROW = 512 * 256
# vLLM's piecewise graphs leave attention to be launched, which on an H200 took this share as long.
_PIECEWISE_LAUNCH = 0.4


class GraphCosts(NamedTuple):
    """Measured when the graphs are captured."""

    launch_seconds: float
    """Of a forward pass, kernel by kernel."""
    token_seconds: float
    """Of all kernels but attention to the history."""
    pair_seconds: float
    """Of absorbed attention from one token to one earlier token, over all layers."""
    max_piecewise_tokens: int = 0
    """vLLM has graphs of its own for steps up to this size."""

    def favour_graph(self, lengths: Indices, histories: Indices) -> bool:
        """For each prompt of a step, its tokens and those before them."""
        num_pairs = float(lengths.astype(float) @ histories)
        expanded = num_pairs * _EXPANDED_PAIR + float(histories.sum()) * _EXPANDED_ROW
        shared = self.token_seconds * float(lengths.sum())
        is_piecewise = lengths.sum() <= self.max_piecewise_tokens
        launch = self.launch_seconds * (_PIECEWISE_LAUNCH if is_piecewise else 1)
        ordinary = max(launch, shared + self.pair_seconds * expanded / _ABSORBED_PAIR)
        return shared + self.pair_seconds * num_pairs <= ordinary
