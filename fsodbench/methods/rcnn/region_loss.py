"""The optional `region_loss` slot of R-CNN: additional loss terms over the sampled regions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from fsodbench.methods.contract import Part


@dataclass(frozen=True)
class SampledRegions:
    """The R regions that one step samples from all its images, with C classes in the model."""

    vectors: Tensor  # [R, D], before fusion.
    logits: Tensor  # [R, C + 1], after fusion with the first paired class.
    labels: Tensor  # [R]; C is the background.
    ious: Tensor  # [R]: with the assigned object; 0 for background.
    valid: Tensor  # [R]: false for padding rows, which must not contribute to a loss.
    shot_vectors: Tensor  # [N, K, D]; zeros if the method has no fusion.
    shot_labels: Tensor  # [N]
    step: int | Tensor  # The index of the step within its stage.


class RegionLoss(Part, ABC):
    """Gets the width D of the region vectors, and the number of classes that the model has."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, regions: SampledRegions) -> dict[str, Tensor]:
        """Named scalars, which are added to the detector's losses."""

    def add_classes(self, classes: int) -> None:
        """Grow any per-class parameters to this many classes."""
