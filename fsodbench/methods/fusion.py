"""The part that combines a region's or a cell's vector f with a class vector p.

At test time R-CNN needs only six outputs of each class's pass: its logit, the background's, and its four
box deltas. `fold_heads` moves those rows of the heads into the support memory, and `apply_folded_heads`
applies them without forming the fused vector.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.aggregator import set_identity
from fsodbench.methods.contract import Part
from fsodbench.methods.registry import register


@dataclass(frozen=True)
class EncodedShots:
    """What a fusion makes of a training step's supports."""

    class_vectors: Tensor  # [N, D]: fused with the regions.
    meta_vectors: Tensor  # [N, K, D]: the input of the head's meta classifier.
    losses: dict[str, Tensor] = field(default_factory=dict)


@register("fusion", "none")
class Fusion(Part):
    """Combines [..., D] with [..., D], broadcasting. This base class ignores the class vector.

    A subclass needs only `forward`; override `fold_heads` and `apply_folded_heads` for speed.
    On R-CNN, the result may have another `output_width` than D.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.output_width = width

    def forward(self, features: Tensor, vectors: Tensor) -> Tensor:
        return features.expand(torch.broadcast_shapes(features.shape, vectors.shape))

    def encode_shots(self, shot_vectors: Tensor, seeds: Tensor) -> EncodedShots:
        """R-CNN calls it in training, with each shot's vector [N, K, D] and the queries' seeds."""
        return EncodedShots(shot_vectors.mean(dim=1), shot_vectors)

    def fuse_samples(self, features: Tensor, vectors: Tensor, is_valid: Tensor) -> Tensor:
        """R-CNN's training call, for [B, 1 or P, R, D] and [B, P, 1, D]. `is_valid` [B, R] masks padding."""
        fused: Tensor = self(features, vectors)
        return fused

    def fold_heads(self, vectors: Tensor, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
        """The `folded` table, from class vectors [N, D] and each class's head rows [N, 6, D] and [N, 6]."""
        return {"vectors": vectors, "weight": weight, "bias": bias}

    def apply_folded_heads(self, features: Tensor, folded: dict[str, Tensor]) -> Tensor:
        """The heads' rows applied to the fusion of every region [R, D] with every class: [R, N, 6]."""
        if type(self) is Fusion:
            return apply_class_rows(features, folded)
        ways = _count_chunk_classes(features)
        outputs = [
            torch.einsum("rnd,nod->rno", self(features[:, None], vectors), weight)
            for vectors, weight in zip(
                folded["vectors"].split(ways), folded["weight"].split(ways), strict=True
            )
        ]
        return torch.cat(outputs, dim=1) + folded["bias"]


def _count_chunk_classes(features: Tensor) -> int:
    """The number n of classes that keeps a tensor [n, R, D] within the processor's cache."""
    return max(1, (2**20 if features.is_cpu else 2**26) // max(1, features.numel()))


def apply_class_rows(features: Tensor, folded: dict[str, Tensor]) -> Tensor:
    """[R, N, 6], for a fusion that `fold_heads` has reduced to one linear layer for each class."""
    outputs = F.linear(features, folded["weight"].flatten(0, 1), folded["bias"].flatten())
    return outputs.view(len(features), *folded["bias"].shape)


@register("fusion", "product")
class Product(Fusion):
    """f * p (Yan et al., 2019)."""

    def forward(self, features: Tensor, vectors: Tensor) -> Tensor:
        return features * vectors

    def fold_heads(self, vectors: Tensor, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
        return {"weight": weight * vectors[:, None], "bias": bias}

    def apply_folded_heads(self, features: Tensor, folded: dict[str, Tensor]) -> Tensor:
        return apply_class_rows(features, folded)


@register("fusion", "nlf")
class NonLinearFusion(Fusion):
    """W_o [relu(W1 (f * p)), relu(W2 (f - p)), relu(W3 [f, p]), f] (Wang et al., 2024, FPD)."""

    def __init__(self, width: int, *, start: Literal["random", "identity"] = "random") -> None:
        super().__init__(width)
        self.product = nn.Linear(width, width // 2)
        self.difference = nn.Linear(width, width // 2)
        self.pair = nn.Linear(2 * width, width // 2)
        self.merge = nn.Linear(3 * (width // 2) + width, width)
        if start == "identity":
            # Frozen features already separate the classes; a random W_o would scramble them.
            set_identity(self.merge, offset=3 * (width // 2))

    def forward(self, features: Tensor, vectors: Tensor) -> Tensor:
        f, p = torch.broadcast_tensors(features, vectors)
        branches = (self.product(f * p), self.difference(f - p), self.pair(torch.cat([f, p], dim=-1)))
        fused: Tensor = self.merge(torch.cat([*(branch.relu() for branch in branches), f], dim=-1))
        return fused

    def fold_heads(self, vectors: Tensor, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
        # No activation follows W_o, so the heads multiply into it; W2 and W3 split into an f and a p term.
        width = vectors.shape[1]
        merged = weight @ self.merge.weight
        difference = self.difference.bias - F.linear(vectors, self.difference.weight)
        pair = F.linear(vectors, self.pair.weight[:, width:], self.pair.bias)
        return {
            "vectors": vectors,
            "shifts": torch.cat([difference, pair], dim=1),
            "product_rows": merged[..., : width // 2].contiguous(),
            "shared_rows": merged[..., width // 2 : -width].contiguous(),
            "weight": merged[..., -width:].contiguous(),
            "bias": weight @ self.merge.bias + bias,
        }

    def apply_folded_heads(self, features: Tensor, folded: dict[str, Tensor]) -> Tensor:
        width = features.shape[1]
        shared = torch.cat(
            [F.linear(features, self.difference.weight), F.linear(features, self.pair.weight[:, :width])],
            dim=1,
        )
        ways = _count_chunk_classes(features)
        names = ("vectors", "shifts", "product_rows", "shared_rows")
        outputs = [
            self.product(features * vectors[:, None]).relu_() @ product_rows.mT
            + (shared + shifts[:, None]).relu_() @ shared_rows.mT
            for vectors, shifts, product_rows, shared_rows in zip(
                *(folded[name].split(ways) for name in names), strict=True
            )
        ]
        return torch.cat(outputs).transpose(0, 1) + apply_class_rows(features, folded)
