"""FSDetView: Meta R-CNN with a product, a difference and the plain region vector (Xiao and Marlet, 2020)."""

import torch
from torch import Tensor, nn

from fsodbench.methods.fusion import Fusion
from fsodbench.methods.rcnn.affine import ChannelAffine
from fsodbench.methods.rcnn.paper_settings import tabulate_schedules
from fsodbench.methods.registry import Method, register, register_method

_EPSILON = 1e-5
_MOMENTUM = 0.1


class RegionNorm(nn.Module):
    """Batch norm without affine terms, whose batch is one image's regions under one class vector."""

    track_running_stats = True  # So that `frozen` also fixes the statistics.
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x: Tensor, is_valid: Tensor | None) -> Tensor:
        """In training, x is [B, P, R, D], and rows that are not `is_valid` [B, R] enter no statistic."""
        if is_valid is None or not self.training:
            return (x - self.running_mean) * (self.running_var + _EPSILON).rsqrt()
        weights = is_valid[:, None, :, None].float()
        counts = weights.sum(dim=2, keepdim=True).clamp(min=1)
        mean = (x * weights).sum(dim=2, keepdim=True) / counts
        variance = ((x - mean).square() * weights).sum(dim=2, keepdim=True) / counts
        with torch.no_grad():
            self.running_mean.lerp_(mean.mean(dim=(0, 1, 2)), _MOMENTUM)
            unbiased = variance * counts / (counts - 1).clamp(min=1)
            self.running_var.lerp_(unbiased.mean(dim=(0, 1, 2)), _MOMENTUM)
        return (x - mean) * (variance + _EPSILON).rsqrt()


@register("fusion", "fsdetview")
class ConcatenatedFusion(Fusion):
    """[g1(f * p), g2(f - p), f], where each g is a linear layer to half the width, batch norm and a ReLU."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        branch_width = width // 2
        self.output_width = 2 * branch_width + width
        self.product = nn.Linear(width, branch_width)
        self.difference = nn.Linear(width, branch_width)
        self.norm = RegionNorm(2 * branch_width)
        self.affine = ChannelAffine(2 * branch_width)
        for layer in (self.product, self.difference):
            nn.init.normal_(layer.weight, std=0.001)
            nn.init.zeros_(layer.bias)
        nn.init.normal_(self.affine.weight, mean=1.0, std=0.02)

    def forward(self, features: Tensor, vectors: Tensor, is_valid: Tensor | None = None) -> Tensor:
        # W (f - p) + b = (W f + b) - W p, which needs no product for each pair of region and class.
        difference = self.difference(features) - nn.functional.linear(vectors, self.difference.weight)
        branches = torch.cat([self.product(features * vectors), difference], dim=-1)
        branches = self.affine(self.norm(branches, is_valid)).relu()
        return torch.cat([branches, features.expand(*branches.shape[:-1], -1)], dim=-1)

    def fuse_samples(self, features: Tensor, vectors: Tensor, is_valid: Tensor) -> Tensor:
        fused: Tensor = self(features, vectors, is_valid)
        return fused


_OPTIMISER = {"batch": 32, "lr": 0.005, "augment": {"short_sides_px": []}}
# The norm is not frozen, so its statistics keep updating, as in MMFewShot.
_FROZEN = ["backbone", "rpn", "regions", "fusion.product", "fusion.difference", "fusion.affine"]
_PAPER = {
    "query": {"short_side_px": 600, "long_side_px": 1000},
    "support": {"mode": "whole"},
    "base": _OPTIMISER | {"steps": 18_000, "warmup_steps": 100, "drops": [16_000]},
    "finetune": _OPTIMISER | tabulate_schedules([100, 300, 500, 800, 1000]) | {"frozen": _FROZEN},
}

register_method(Method("fsdetview", detector="rcnn", fusion="fsdetview", recipes={"paper": _PAPER}))
