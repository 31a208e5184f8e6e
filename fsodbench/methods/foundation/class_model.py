"""What the shots determine about each class. Every quantity has a closed form."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.boxes import compute_pairwise_iou
from fsodbench.methods.foundation.masks import Masks
from fsodbench.methods.foundation.pooling import compute_bin_weights, compute_box_weights, normalise_weights
from fsodbench.methods.foundation.trunk import SOURCE_CLASS_COUNT, FoundationOutputs

LAYOUT_BINS = 3
_LAYOUT_WIDTH = 96
_PRIOR_LOG_SIDE_STD = 0.6
_PRIOR_WEIGHT = 3  # In shots.
_BOX_CORRECTION_RANGE = (-0.1, 0.4)  # Beyond it, the mask is of a part or of another object.
_RIDGE_PENALTY = 2.0
_SHOT_WEIGHT = 3.0  # Relative to a background region.
_MIN_SOURCE_PROBABILITY = 0.05


@dataclass(frozen=True)
class Regions:
    """Measurements of masks and their boxes, which do not depend on a class."""

    vectors: Tensor  # [R, C]: the mean whitened feature, as a unit vector.
    log_sides: Tensor  # [R]: of the geometric mean of the sides, in cells.
    elongations: Tensor  # [R]: the absolute logarithm of the aspect ratio.
    fills: Tensor  # [R]: the mask's area over its box's.
    source_probabilities: Tensor  # [R, the source detector's classes], from its boxes that overlap this one.

    @classmethod
    def measure(cls, outputs: FoundationOutputs, cells: Tensor, masks: Masks, boxes: Tensor) -> "Regions":
        """`cells` [cells, C] are whitened. A shot's `boxes` are its labels, and a candidate's its own."""
        weights = normalise_weights(masks.coverage) + compute_box_weights(
            boxes, outputs.grid, is_centred=True
        )
        log_sides = outputs.measure_sides(boxes).clamp(min=0.01).log()
        box_areas = outputs.measure_sides(masks.boxes).prod(dim=1).clamp(min=0.01)
        overlaps = (2 * compute_pairwise_iou(boxes, outputs.boxes) - 0.8).clamp(0, 1)
        return cls(
            F.normalize(weights @ cells, dim=1),
            log_sides.mean(dim=1),
            log_sides.diff(dim=1)[:, 0].abs(),
            (masks.coverage.sum(dim=1) / box_areas).clamp(max=1),
            (overlaps[..., None] * outputs.probabilities).amax(dim=1),
        )


@dataclass(frozen=True)
class Shots:
    regions: Regions
    labels: Tensor  # [M]
    layouts: Tensor  # [M, bins, C]
    mask_log_sides: Tensor  # [M]: as `Regions.log_sides`, for the mask's box.


def pool_layouts(outputs: FoundationOutputs, cells: Tensor, boxes: Tensor) -> Tensor:
    """[R, bins, C]: how each bin of a box differs from its mean, which tells an object from its parts."""
    layouts = compute_bin_weights(boxes, outputs.grid, LAYOUT_BINS) @ cells
    return layouts - layouts.mean(dim=1, keepdim=True)


class ClassModel(nn.Module):
    mean: Tensor
    whitening: Tensor
    layout_basis: Tensor
    log_side_std: Tensor
    # The first axis of the others is the classes.
    prototypes: Tensor
    discriminants: Tensor
    layouts: Tensor
    source_weights: Tensor
    log_sides: Tensor
    elongations: Tensor
    fills: Tensor
    box_corrections: Tensor  # The logarithm of a labelled box's side over that of its mask's box.

    def __init__(self, class_count: int, channels: int) -> None:
        super().__init__()
        layout_width = min(_LAYOUT_WIDTH, channels)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("whitening", torch.eye(channels))
        self.register_buffer("layout_basis", torch.eye(channels, layout_width))
        self.register_buffer("log_side_std", torch.tensor(_PRIOR_LOG_SIDE_STD))
        widths = {"prototypes": channels, "discriminants": channels, "source_weights": SOURCE_CLASS_COUNT}
        for name, width in (widths | {"layouts": LAYOUT_BINS**2 * layout_width}).items():
            self.register_buffer(name, torch.zeros(class_count, width))
        for name in ("log_sides", "elongations", "fills", "box_corrections"):
            self.register_buffer(name, torch.zeros(class_count))

    def whiten_cells(self, outputs: FoundationOutputs) -> Tensor:
        """[cells, C], unit vectors."""
        return F.normalize((outputs.cells - self.mean) @ self.whitening, dim=1)

    def fit_whitening(self, cell_batches: Iterable[Tensor]) -> None:
        """Half whitening, shrunk: a direction is divided by (its variance + the mean variance) ** (1 / 4)."""
        count, total, products = (
            0,
            torch.zeros_like(self.mean).double(),
            torch.zeros_like(self.whitening).double(),
        )
        for cells in cell_batches:
            count += len(cells)
            total += cells.sum(dim=0)
            products += cells.T @ cells
        mean = total / count
        variances, directions = torch.linalg.eigh(products / count - mean.outer(mean))
        variances = variances.clamp(min=1e-12)
        self.mean.copy_(mean)
        self.whitening.copy_(directions * (variances + variances.mean()) ** -0.25)

    def fit_classes(self, shots: Shots, foreground_products: Tensor) -> None:
        """`foreground_products` [C, C] is the second moment of the whitened cells inside the shots."""
        regions = shots.regions
        members = F.one_hot(shots.labels, len(self.prototypes)).T.float()
        counts = members.sum(dim=1)

        def shrink_means(values: Tensor, prior: Tensor, prior_weight: float) -> Tensor:
            return (members @ values + prior_weight * prior) / (counts + prior_weight)

        self.prototypes.copy_(F.normalize(members @ regions.vectors, dim=1))
        self.layout_basis.copy_(torch.linalg.eigh(foreground_products)[1][:, -self.layout_basis.shape[1] :])
        layouts = F.normalize((shots.layouts @ self.layout_basis).flatten(1), dim=1)
        self.layouts.copy_(F.normalize(members @ layouts, dim=1))
        probabilities = members @ regions.source_probabilities / counts.clamp(min=1)[:, None]
        self.source_weights.copy_(
            probabilities / (probabilities.amax(dim=1, keepdim=True) + _MIN_SOURCE_PROBABILITY)
        )
        self.log_sides.copy_(shrink_means(regions.log_sides, regions.log_sides.mean(), 0.5))
        self.elongations.copy_(shrink_means(regions.elongations, regions.elongations.mean(), 1))
        self.fills.copy_(shrink_means(regions.fills, regions.fills.mean(), 0.5))
        residuals = regions.log_sides - (members @ regions.log_sides / counts)[shots.labels]
        squares = residuals.square().sum() + _PRIOR_WEIGHT * _PRIOR_LOG_SIDE_STD**2
        self.log_side_std.copy_((squares / (len(residuals) - (counts > 0).sum() + _PRIOR_WEIGHT)).sqrt())
        corrections = (regions.log_sides - shots.mask_log_sides).clamp(*_BOX_CORRECTION_RANGE)
        self.box_corrections.copy_(shrink_means(corrections, corrections.median(), 2))

    def fit_discriminants(self, shots: Shots, unlabelled: Tensor, background_fraction: float) -> None:
        """Ridge regression of each class against the others and the background; its shots score 1 on average.

        Of the `unlabelled` regions' vectors, only the `background_fraction` that least resemble any class are
        background, because the rest may be objects that have no label.
        """
        order = (unlabelled @ self.prototypes.T).amax(dim=1).argsort()
        background = unlabelled[order[: round(background_fraction * len(order))]]
        vectors = shots.regions.vectors
        members = F.one_hot(shots.labels, len(self.prototypes)).T.float()
        products = _SHOT_WEIGHT * vectors.T @ vectors + background.T @ background
        products.diagonal().add_(_RIDGE_PENALTY)
        weights = torch.linalg.solve(products, (members @ vectors).T).T
        mean_scores = (weights * (members @ vectors)).sum(dim=1) / members.sum(dim=1).clamp(min=1)
        self.discriminants.copy_(weights / mean_scores.clamp(min=1e-6)[:, None])
