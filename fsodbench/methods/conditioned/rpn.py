"""The class-conditioned RPN: Attention RPN (Fan et al., 2020), and Meta-RPN (Han et al., 2022)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.conditioned.relation import project_pair
from fsodbench.methods.contract import Pyramid
from fsodbench.methods.rcnn.levelwise_rpn import LevelwiseRPN
from fsodbench.methods.rcnn.rpn import AnchorOutputs
from fsodbench.methods.registry import register


class FusionBranches(nn.Module):
    """A linear head over [relu(W1 (t - p)), relu(W2 [t, p])]. If p is wider than t, it is projected first."""

    def __init__(self, channels: int, width: int, outputs: int) -> None:
        super().__init__()
        self.projection = nn.Identity() if channels == width else nn.Linear(channels, width, bias=False)
        self.difference, self.pair = nn.Linear(width, width), nn.Linear(2 * width, width)
        self.output = nn.Linear(2 * width, outputs, bias=False)
        nn.init.normal_(self.output.weight, std=0.01)

    def forward(self, cells: Tensor, prototypes: Tensor) -> Tensor:
        """[B, T, width], [B, C] -> [B, T, outputs]"""
        vectors = self.projection(prototypes)[:, None]
        branches = (self.difference(cells - vectors), project_pair(self.pair, cells, vectors))
        outputs: Tensor = self.output(torch.cat(branches, dim=2).relu()).float()
        return outputs


@register("rpn", "conditioned")
class ConditionedRPN(LevelwiseRPN):
    """Proposes objects of one class: its heads read t = relu(conv(X * p)), for the class's prototype p.

    With `fusion`, heads on t - p and on [t, p] add to their outputs.
    """

    def __init__(self, backbone: Backbone, *, fusion: bool = False, **settings: Any) -> None:
        super().__init__(backbone, **settings)
        outputs = 5 * self.anchors_per_cell  # A logit and four deltas.
        self.fusion = FusionBranches(backbone.channels, self.conv.out_channels, outputs) if fusion else None

    def score_anchors(self, levels: Pyramid, prototypes: Tensor) -> AnchorOutputs:
        """The outputs for each image and its class's `prototypes` [B, levels, C]."""
        by_level = prototypes.to(levels[0].dtype).unbind(dim=1)
        outputs: AnchorOutputs = self([x * p[..., None, None] for x, p in zip(levels, by_level, strict=True)])
        if self.fusion is None:
            return outputs
        assert outputs.features is not None
        cells = outputs.features.split([x.shape[2:].numel() for x in levels], dim=1)
        added = torch.cat([self.fusion(t, p) for t, p in zip(cells, by_level, strict=True)], dim=1)
        logits, deltas = added.view(len(added), -1, 5).split([1, 4], dim=2)
        return replace(outputs, logits=outputs.logits + F.pad(logits, (0, 1)), deltas=outputs.deltas + deltas)
