"""The multi-relation head (Fan et al., 2020), with the additions of Meta Faster R-CNN (Han et al., 2022).

It compares region maps Q [B, R, 7, 7, D] with one support map S [B, 1, 7, 7, D] for each image. It has no
per-class weights.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.aggregator import set_identity
from fsodbench.methods.contract import Part
from fsodbench.methods.registry import register

MAP_SIDE = 7
_FIXED_GAIN = 1e-4
_IDENTITY_LOGIT_SCALE = 10.0  # With `start = "identity"`: the object logit at a correlation of 1.


def project_pair(layer: nn.Linear, first: Tensor, second: Tensor) -> Tensor:
    """`layer` of the concatenation of two inputs of equal width, whose leading axes broadcast."""
    first_weight, second_weight = layer.weight.chunk(2, dim=1)
    return F.linear(first, first_weight) + F.linear(second, second_weight, layer.bias)


def align_maps(query: Tensor, support: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """Q + g2 m Q and S + g1 m A S / 49, where A = Q S^T and m is the sigmoid of its row sums."""
    query_cells, support_cells = query.flatten(2, 3), support.flatten(2, 3)
    affinities = query_cells @ support_cells.mT  # [B, R, 49, 49]
    mask = affinities.sum(dim=-1, keepdim=True).sigmoid()
    aligned = (affinities / support_cells.shape[2]) @ support_cells
    return (
        (query_cells * (1 + gains[1] * mask)).view(query.shape),
        (support_cells + gains[0] * mask * aligned).view(query.shape),
    )


class PatchRelation(nn.Module):
    """Reduces maps to vectors with unpadded layers. The caller applies `reduce`, the first of them."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.reduce = nn.Linear(inputs, width // 4, bias=False)
        self.conv = nn.Conv2d(width // 4, width // 4, 3, bias=False)
        self.expand = nn.Linear(width // 4, width, bias=False)

    def forward(self, reduced: Tensor) -> Tensor:
        maps = F.avg_pool2d(reduced.relu().flatten(0, 1).movedim(-1, 1), 3, stride=1)  # 7 x 7 -> 5 x 5
        cells: Tensor = self.expand(self.conv(maps).relu().movedim(1, -1)).relu()  # 3 x 3
        return cells.mean(dim=(1, 2)).view(*reduced.shape[:2], -1)


@register("head", "relation")
class RelationHead(Part):
    """Global, local and patch branches, whose logits are summed. The patch branch regresses the box.

    `fusion` adds a layer norm and a branch on Q - S, and lets every branch regress. `alignment` applies
    `align_maps` first. With `start = "identity"`, the initial logit is the correlation of Q and S.
    """

    def __init__(
        self,
        width: int,
        *,
        fusion: bool = False,
        alignment: Literal["off", "fixed", "learned"] = "off",
        start: Literal["random", "identity"] = "random",
    ) -> None:
        super().__init__()
        if width < 4:
            raise StudyError(f"The relation head needs at least 4 channels; the regions have {width}.")
        self.global_pair, self.global_hidden = nn.Linear(2 * width, width), nn.Linear(width, width)
        self.local = nn.Linear(width, width, bias=False)
        self.patch = PatchRelation(2 * width, width)
        self.difference = PatchRelation(width, width) if fusion else None
        branches = ["global", "local", "patch", *["difference"] * fusion]
        self.classifiers = nn.ModuleDict({name: nn.Linear(width, 2) for name in branches})
        self.regressors = nn.ModuleDict(
            {name: nn.Linear(width, 4) for name in (branches if fusion else ["patch"])}
        )
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif name.startswith("regressors"):
                nn.init.normal_(parameter, std=0.001)
            elif start == "random" or name.startswith("classifiers"):
                nn.init.normal_(parameter, std=0.01)
        self.local_scale = 1.0
        if start == "identity":
            self.local_scale = MAP_SIDE**-2
            set_identity(self.local)
            self.get_parameter("classifiers.local.weight").data[0] = _IDENTITY_LOGIT_SCALE / width
        self.norm = nn.LayerNorm([MAP_SIDE, MAP_SIDE, width]) if fusion else nn.Identity()
        self.gains: Tensor | None
        if alignment == "learned":
            self.gains = nn.Parameter(torch.zeros(2))
        else:
            fixed_gains = torch.full((2,), _FIXED_GAIN) if alignment == "fixed" else None
            self.register_buffer("gains", fixed_gains, persistent=False)

    def forward(self, query: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, R, 2], object first and then background, and deltas [B, R, 4]."""
        if self.gains is not None:
            query, support = align_maps(query, support, self.gains)
        query, support = self.norm(query), self.norm(support)
        pooled = project_pair(self.global_pair, query.mean(dim=(2, 3)), support.mean(dim=(2, 3)))
        correlation = (self.local(query) * self.local(support)).sum(dim=(2, 3))
        vectors = {
            "global": self.global_hidden(pooled.relu()).relu(),
            "local": correlation.relu() * self.local_scale,
            "patch": self.patch(project_pair(self.patch.reduce, query, support)),
        }
        if self.difference is not None:
            vectors["difference"] = self.difference(self.difference.reduce(query - support))
        logits, deltas = (
            torch.stack([layer(vectors[name]).float() for name, layer in layers.items()]).sum(dim=0)
            for layers in (self.classifiers, self.regressors)
        )
        return logits, deltas
