"""The likelihood of a box's size under each class, for imagery of constant scale, such as aerial images."""

import torch
from torch import Tensor, nn

from fsodbench.methods.boxes import compute_areas
from fsodbench.methods.contract import Support

_DEGREES_OF_FREEDOM = 5  # Heavy tails, since a few shots never show the extremes.
_MIN_VARIANCE = 0.1**2
_PRIOR_VARIANCE = 0.35**2  # Divided by the number of shots.


class SizePrior(nn.Module):
    """Student's t over the logarithm of a box's side, with a peak of 1, raised to the power `weight`."""

    means: Tensor
    precisions: Tensor

    def __init__(self, classes: int, weight: float) -> None:
        super().__init__()
        self.power = -weight * (_DEGREES_OF_FREEDOM + 1) / 2
        self.register_buffer("means", torch.zeros(classes))
        self.register_buffer("precisions", torch.zeros(classes))

    def fit_sizes(self, support: Support) -> None:
        """Grow to the classes of `support`. If their sizes are unknown, every size has likelihood 1."""
        self.means, self.precisions = (self.means.new_zeros(len(support.labels)) for _ in range(2))
        if support.sides_px is not None:
            sides = support.sides_px.to(self.means).clamp(min=1).log()
            variances, self.means = torch.var_mean(sides, dim=1, correction=int(sides.shape[1] > 1))
            self.precisions = 1 / (variances + _MIN_VARIANCE + _PRIOR_VARIANCE / sides.shape[1])

    def forward(self, boxes: Tensor) -> Tensor:
        """[..., 4] -> [..., N]"""
        sides = compute_areas(boxes).clamp(min=1).log()[..., None] / 2
        likelihoods: Tensor = (
            1 + (sides - self.means) ** 2 * self.precisions / _DEGREES_OF_FREEDOM
        ) ** self.power
        return likelihoods
