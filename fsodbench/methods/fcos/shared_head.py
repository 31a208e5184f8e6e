"""A dense head for short schedules: the towers run once for all classes, and only a matcher for each.

With `Towers` alone, one logit must learn both whether a cell is an object and whether it matches the support.
Here the towers find objects on the query's own maps. The classes then compete for a cell in a softmax, which
cancels whatever their maps have in common.
"""

from collections.abc import Callable, Iterable
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.aggregator import to_tokens
from fsodbench.methods.boxes import compute_pairwise_iou, flatten_classes
from fsodbench.methods.contract import BoxBatch, Pyramid, Targets
from fsodbench.methods.fcos import dense
from fsodbench.methods.fcos.head import Towers
from fsodbench.methods.fcos.refinement import BoxRefiner
from fsodbench.methods.fcos.targets import BACKGROUND, CellTargets, decode_distances, ignore_unlabelled_cells
from fsodbench.methods.ops.backend import disable_autocast
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.random import draw_uniform
from fsodbench.methods.registry import register

# From each level's flat indices [B, S] to the levels [B * N, C, 1, S] of each chunk of N classes.
ConditionCells = Callable[[list[Tensor]], Iterable[Pyramid]]
_MIN_CLASS_PROBABILITY = 0.01
_MAX_VOTERS = 3000  # Memory is quadratic in it.
_FULL_VOTE = 64  # The sum of agreeing cells' scores below which a score is lowered.


@register("head", "shared_towers")
class SharedTowers(Towers):
    """The matcher reads single cells. It trains on `samples` positive cells of each level.

    With `vote_iou`, a cell's class probabilities are averaged over the cells whose boxes overlap its own.
    With `refined_samples`, a `BoxRefiner` corrects and rescores the boxes, and trains on that many an image.
    With `ignore_above`, a cell outside every box is excluded from the loss if its probability is higher,
    because it may belong to an unlabelled object.
    """

    inference_settings = ("vote_iou", "quality_power")

    def __init__(
        self,
        channels: int,
        strides: tuple[int, ...],
        *,
        width: PositiveInt = 256,
        kernels: tuple[Literal[1, 3, 5], ...] = (3, 3, 3, 3),
        groups: NonNegativeInt = 32,
        stride_units: bool = False,
        samples: PositiveInt = 24,
        vote_iou: Annotated[float, Field(gt=0, lt=1)] | None = None,
        refined_samples: NonNegativeInt = 0,
        quality_power: PositiveFloat = 1.0,
        ignore_above: Annotated[float, Field(gt=0, lt=1)] | None = None,
    ) -> None:
        super().__init__(
            channels, strides, width=width, kernels=kernels, groups=groups, stride_units=stride_units
        )
        if quality_power != 1 and not refined_samples:
            raise StudyError(f"head.quality_power = {quality_power} needs head.refined_samples above 0.")
        self.sample_count = samples
        self.vote_iou = vote_iou
        self.quality_power = quality_power
        self.ignore_above = ignore_above
        # The dot product of a query and a support is linear in their product, and quadratic in their sum.
        self.match_weights = nn.Parameter(torch.zeros(2, channels))
        self.matcher = nn.Sequential(nn.Linear(channels, width), nn.ReLU(), nn.Linear(width, 1, bias=False))
        self.refined_sample_count = refined_samples
        self.refiner = BoxRefiner(channels, strides) if refined_samples else None

    def compute_match_logits(self, condition_cells: ConditionCells, indices: list[Tensor]) -> Tensor:
        """[B, S, N], for the S cells of all levels that `indices` select."""
        linear, quadratic = self.match_weights
        chunks = []
        for levels in condition_cells(indices):
            tokens = torch.cat([to_tokens(maps) for maps in levels], dim=1)
            logits = tokens @ linear + tokens.square() @ quadratic + self.matcher(tokens)[..., 0]
            chunks.append(logits.float().view(len(indices[0]), -1, tokens.shape[1]))
        return torch.cat(chunks, dim=1).mT

    def compute_losses(
        self,
        query: Pyramid,
        windows: Pyramid,
        condition_cells: ConditionCells,
        cells: CellTargets,
        targets: Targets,
        object_ways: Tensor,
        balanced: bool,
    ) -> dict[str, Tensor]:
        """The towers learn all objects as one class. `cells` are those of `windows`, a part of `query`."""
        logits, centre_logits = torch.cat([self.classify_cells(x) for x in windows], dim=1).unbind(dim=2)
        distances = torch.cat([self.regress_distances(x, level) for level, x in enumerate(windows)], dim=1)
        if self.ignore_above:
            cells = ignore_unlabelled_cells(cells, targets.boxes, logits.sigmoid() > self.ignore_above)
        is_target = cells.assigned[:, None] >= 0
        losses = dense.compute_cell_losses(
            logits[:, None], is_target, centre_logits, distances, cells, targets.boxes, balanced
        )
        # The largest of weight / exponential noise are a weighted sample without replacement.
        noise = -draw_uniform(targets.seeds, "match_cells", logits.shape[1]).log()
        weights = dense.compute_balanced_weights(cells.assigned, targets.boxes.shape[1])
        sizes = [maps.shape[2:].numel() for maps in windows]
        indices = _select_best_cells((weights / noise).split(sizes, dim=1), self.sample_count)
        by_level = zip(cells.assigned.split(sizes, dim=1), indices, strict=True)
        assigned = torch.cat([level.gather(1, index) for level, index in by_level], dim=1)
        losses["match"] = _compute_match_loss(
            self.compute_match_logits(condition_cells, indices), assigned, object_ways
        )
        if self.refiner:
            # Objects and background get equal weight, and the background's goes to its false positives.
            false_positives = logits.detach().sigmoid().square() * (cells.assigned == BACKGROUND)
            weights = F.normalize(weights, p=1) + F.normalize(false_positives, p=1)
            (index,) = _select_best_cells([weights / noise], self.refined_sample_count)
            boxes = gather_rows(decode_distances(cells.centres, distances.detach()), index)
            losses |= self.refiner.compute_losses(query, boxes, targets)
        return losses

    def find_candidates(
        self, query: Pyramid, condition_cells: ConditionCells, labels: Tensor, threshold: float, limit: int
    ) -> BoxBatch:
        """A candidate for each of `labels` at the `limit` best cells of each level, above `threshold`."""
        levels = [dense.decode_level(self, x, level, threshold, labels[:1]) for level, x in enumerate(query)]
        indices = _select_best_cells([level.scores for level in levels], limit)
        level_boxes = (gather_rows(level.boxes, index) for level, index in zip(levels, indices, strict=True))
        level_scores = (level.scores.gather(1, index) for level, index in zip(levels, indices, strict=True))
        boxes, scores = torch.cat(list(level_boxes), dim=1), torch.cat(list(level_scores), dim=1).clamp(min=0)
        probabilities = self.compute_match_logits(condition_cells, indices).softmax(dim=2)
        if self.vote_iou or self.refiner:
            scores, rows = scores.topk(min(limit, _MAX_VOTERS, scores.shape[1]), dim=1)
            boxes, probabilities = gather_rows(boxes, rows), gather_rows(probabilities, rows)
        if self.refiner:
            boxes, qualities = self.refiner(query, boxes)
            scores = scores * qualities**self.quality_power
        if self.vote_iou:
            probabilities = compute_class_votes(boxes, scores, probabilities, self.vote_iou)
        class_scores = scores[..., None] * probabilities
        return flatten_classes(boxes[:, :, None], class_scores, labels, _MIN_CLASS_PROBABILITY * threshold)


def _compute_match_loss(logits: Tensor, assigned: Tensor, object_ways: Tensor) -> Tensor:
    """The cross-entropy of `logits` [B, S, N] at the positive cells. An image's objects count equally."""
    ways = object_ways.gather(1, assigned.clamp(min=0))
    errors = F.cross_entropy(logits.flatten(0, 1), ways.flatten(), reduction="none")
    weights = dense.compute_balanced_weights(assigned, object_ways.shape[1]).flatten()
    return (errors * weights).sum() / compute_loss_normaliser(weights.sum())


def compute_class_votes(boxes: Tensor, scores: Tensor, probabilities: Tensor, min_iou: float) -> Tensor:
    """The mean of `probabilities` [B, R, N] over each box's neighbours, weighted by their `scores` [B, R].

    One cell sees only a part of an object. The mean is scaled by the fourth root of its total weight, because
    few cells agree on a poor box.
    """
    weights = (compute_pairwise_iou(boxes, boxes) > min_iou) * scores[:, None]
    totals = weights.sum(dim=2, keepdim=True).clamp(min=1e-6)
    with disable_autocast(boxes.device):
        return weights @ probabilities / totals * (totals / _FULL_VOTE).clamp(max=1) ** 0.25


def _select_best_cells(level_scores: Iterable[Tensor], count: int) -> list[Tensor]:
    return [scores.topk(min(count, scores.shape[1]), dim=1).indices for scores in level_scores]
