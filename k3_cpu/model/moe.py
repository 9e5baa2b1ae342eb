"""K3's feed-forward layers: SiTU, the dense MLP and LatentMoE. Every rank holds them whole."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from k3_cpu.model.layers import Linear, RmsNorm, Weight, parameter, project


class Situ:
    """SwiGLU with both factors softly capped."""

    def __init__(self, config: Any) -> None:
        self.gate_cap: float = config.activation_situ_beta
        self.up_cap: float = config.activation_situ_linear_beta

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        capped = torch.tanh(gate / self.gate_cap) * torch.tanh(up / self.up_cap)
        return capped * gate.sigmoid() * (self.gate_cap * self.up_cap)


class Mlp(nn.Module):
    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        self.situ = Situ(config)
        self.gate_proj = Linear(config.hidden_size, width)
        self.up_proj = Linear(config.hidden_size, width)
        self.down_proj = Linear(width, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return project(self.situ(self.gate_proj(x), self.up_proj(x)), self.down_proj.weight)


class Expert(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        latent, width = config.routed_expert_hidden_size, config.moe_intermediate_size
        self.situ = Situ(config)
        self.w1, self.w3 = Linear(latent, width), Linear(latent, width)
        self.w2 = Linear(width, latent)

    def forward(self, x: Tensor) -> Tensor:
        return project(self.situ(self.w1(x), self.w3(x)), self.w2.weight)


class Gate(Weight):
    def __init__(self, config: Any) -> None:
        super().__init__(config.num_experts, config.hidden_size, dtype=torch.float32)
        self.e_score_correction_bias = parameter(config.num_experts, dtype=torch.float32)
        self.top_k, self.scale = config.num_experts_per_token, config.routed_scaling_factor

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares. The bias moves the choice, not the shares."""
        scores = linear(x.float(), self.weight).sigmoid()
        chosen = (scores + self.e_score_correction_bias).topk(self.top_k).indices
        shares = scores.gather(-1, chosen)
        return chosen, (self.scale * shares / shares.sum(dim=-1, keepdim=True)).to(x.dtype)


class LatentMoe(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, latent = config.hidden_size, config.routed_expert_hidden_size
        self.gate = Gate(config)
        self.routed_expert_down_proj = Linear(hidden, latent)
        self.experts = nn.ModuleList(Expert(config) for _ in range(config.num_experts))
        self.routed_expert_norm = RmsNorm(latent, config.rms_norm_eps)
        self.routed_expert_up_proj = Linear(latent, hidden)
        self.shared_experts = Mlp(config, config.moe_intermediate_size * config.num_shared_experts)

    def forward(self, x: Tensor) -> Tensor:
        chosen, shares = self.gate(x)
        latent = self.routed_expert_down_proj(x)
        routed = torch.zeros_like(latent)
        for expert in chosen.unique().tolist():
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            routed.index_add_(
                0, rows, self.experts[expert](latent[rows]) * shares[rows, ranks, None]
            )
        output: Tensor = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        return output.add_(self.shared_experts(x))
