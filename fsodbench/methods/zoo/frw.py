"""Feature reweighting: one channel gate for each class (Kang et al., 2019), as AAF builds it on FCOS."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.aggregator import Aggregator, select_cells, to_tokens
from fsodbench.methods.contract import Pyramid, SupportFeatures
from fsodbench.methods.registry import Method, register, register_method
from fsodbench.methods.support_cells import compute_cell_overlaps


@register("aggregator", "frw")
class Reweight(Aggregator):
    """Scale each level's channels by the class's gates.

    A `sigmoid` gate is of a crop's mean feature. An `object_mean` gate is the mean feature inside the
    object's box, with its sign, so that the sum of the output's channels is a dot product.
    """

    per_class = True

    def __init__(
        self, channels: int, levels: int, classes: int, *, gate: Literal["sigmoid", "object_mean"] = "sigmoid"
    ) -> None:
        super().__init__(channels, levels, classes)
        self.gate = gate

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        if self.gate == "sigmoid":
            return {"gates": support.compute_channel_gates()}
        means = []
        for maps, stride in zip(support.levels, support.strides, strict=True):
            overlaps = compute_cell_overlaps(support.boxes, maps.shape[-1], stride).flatten(2)[:, :, None]
            means.append((F.normalize(overlaps, p=1, dim=3).to(maps.dtype) @ to_tokens(maps)).mean(dim=1))
        return {"gates": torch.cat(means, dim=1)}

    def forward_cells(self, query: Pyramid, memory: dict[str, Tensor], indices: list[Tensor]) -> Pyramid:
        return self.forward(select_cells(query, indices), memory)

    def forward(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        # [B, 1, C, H, W] * [N, C, 1, 1] -> [B, N, C, H, W]
        return [x[:, None] * memory["gates"][:, level, :, None, None] for level, x in enumerate(query)]


register_method(Method("frw", detector="fcos", aggregator="frw"))
