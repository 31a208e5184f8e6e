"""A method in one file: copy it, rename it, and pass it with `--plugin`."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.aggregator import Aggregator
from fsodbench.methods.contract import Pyramid, SupportFeatures
from fsodbench.methods.registry import Method, register, register_method


@register("aggregator", "cosine_gate")
class CosineGate(Aggregator):
    """Gate each query cell by its cosine similarity to a class's mean support feature."""

    per_class = True  # One output map for each class. If false, all classes share one.

    # Keyword-only arguments are settings, which a study can change: `aggregator.sharpness = 8`.
    def __init__(self, channels: int, levels: int, classes: int, *, sharpness: PositiveFloat = 4.0) -> None:
        super().__init__(channels, levels, classes)
        self.sharpness = sharpness
        self.threshold = nn.Parameter(torch.full((levels,), 0.5))

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        # Runs once for a support set. [N, K, C, h, w] -> [N, levels, C]
        means = torch.stack([x.mean(dim=(1, 3, 4)) for x in support.levels], dim=1)
        return {"prototypes": F.normalize(means, dim=-1)}

    def forward(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        return [self._apply_gate(level, x, memory["prototypes"][:, level]) for level, x in enumerate(query)]

    def _apply_gate(self, level: int, x: Tensor, prototypes: Tensor) -> Tensor:
        cosine = torch.einsum("bchw,nc->bnhw", F.normalize(x, dim=1), prototypes)
        gate = (self.sharpness * (cosine - self.threshold[level])).sigmoid()
        self.tap("attention", lambda: gate, level)  # Recorded for the heatmaps.
        return x[:, None] * gate[:, :, None]  # [B, N, C, H, W]


register_method(Method("cosine_gate", detector="fcos", aggregator="cosine_gate"))
