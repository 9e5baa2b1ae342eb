"""The small building blocks. Parameters are left empty until the checkpoint loads."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. torch gives fp32 to MKL, which on AMD runs at half of oneDNN's rate."""
    if x.numel() < 8 * x.shape[-1] or x.dtype != torch.float32 or not _HAS_ONEDNN:
        return linear(x, weight)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return product


def parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class Weight(nn.Module):
    """A tensor that the checkpoint names `<module>.weight`."""

    def __init__(self, *shape: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = parameter(*shape, dtype=dtype)


class Linear(Weight):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs, inputs)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight)


class RmsNorm(Weight):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.shape, self.weight, self.eps)


def attend_residuals(sources: list[Tensor], norm: RmsNorm, score: Linear) -> Tensor:
    """AttnRes: a softmax over depth replaces the plain sum of the residual stream."""
    if len(sources) == 1:
        return sources[0]
    stacked = torch.stack(sources)
    shares: Tensor = score(norm(stacked)).softmax(dim=0)
    return (shares * stacked).sum(dim=0)
