"""Choosing the scale at which to detect in an image that is much larger or smaller than the training images.

Size alone is ambiguous: a larger image may cover more ground, or show the same view at a higher resolution.
Both hypotheses and the scales between them are tried, and each image keeps the detections of one scale.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fsodbench.data.boxes import compute_areas, intersect_boxes
from fsodbench.data.transforms.tiling import MIN_SIZE_PX
from fsodbench.types import Detections, Floats, ImageSet

_SIZE_TOLERANCE = 1.4  # No search within this factor of the training images' median long side.
_MAX_SCALE_STEP = 2.0  # Between candidates, so one is within a factor of 1.41 of any scale in their range.
_SKIP_EVIDENCE_RATIO = 0.25
_MARGIN_EXPONENT = 4  # Weights confident detections above the many marginal ones of a wrong scale.
_PART_MIN_COVERAGE = 0.5
_PART_MAX_AREA_RATIO = 0.5
_MAX_PARENT_COUNT = 300


@dataclass(frozen=True)
class ScaleCandidate:
    """A tile size and input scale at which to run the model."""

    tile_px: int = 0  # 0 for the full image.
    input_scale: float = 1.0  # Multiplies the model's input size.


@dataclass(frozen=True)
class TrainingScale:
    """The long sides of a model's training images, and its tile side, in source image pixels."""

    median_px: int
    range_px: Sequence[int]  # Lowest and highest usual long side.
    tile_px: int | None = None

    def list_candidates(self, long_side_px: int) -> list[ScaleCandidate]:
        """Coarsest first. An image of a usual size has one candidate: the preprocessing of training."""
        ratio = long_side_px / self.median_px
        (low_px, high_px) = self.range_px
        if low_px <= long_side_px <= high_px or 1 / _SIZE_TOLERANCE <= ratio <= _SIZE_TOLERANCE:
            return [ScaleCandidate(self.tile_px or 0)]
        # A window is the length, in the image's pixels, that is resized to the model's input side.
        same_size_px = self.tile_px or self.median_px
        step_count = math.ceil(abs(math.log(ratio, _MAX_SCALE_STEP)) - 1e-9)
        windows_px = np.geomspace(same_size_px, same_size_px * ratio, step_count + 1).round().astype(int)
        candidates = (
            ScaleCandidate(max(window_px, MIN_SIZE_PX))
            if window_px < long_side_px
            else ScaleCandidate(0, long_side_px / window_px)
            for window_px in sorted(windows_px.tolist(), reverse=True)
        )
        return list(dict.fromkeys(candidates))


def search_scales(
    detect: Callable[[ImageSet, ScaleCandidate], Detections],
    images: ImageSet,
    candidates: Sequence[Sequence[ScaleCandidate]],
    threshold: float,
) -> Detections:
    """Each image's detections at the one of its `candidates` with the most evidence, ordered by image.

    `threshold` is the model's score threshold. An image's result does not depend on the other images.
    """
    searches = [
        _ImageSearch(image_candidates, max(image.width, image.height), threshold)
        for image, image_candidates in zip(images.images, candidates, strict=True)
    ]
    while True:
        batches = defaultdict(list)
        for index, search in enumerate(searches):
            if candidate := search.get_next_candidate():
                batches[candidate].append(index)
        if not batches:
            break
        for candidate, indices in batches.items():
            detections = detect(images.with_images(indices), candidate)
            detections = detections[np.argsort(detections.image, kind="stable")]
            starts = np.searchsorted(detections.image, np.arange(len(indices) + 1))
            for index, start, end in zip(indices, starts[:-1], starts[1:], strict=True):
                rows = replace(detections[start:end], image=np.full(end - start, index))
                searches[index].add_result(candidate, rows)
    return Detections.concatenate([Detections.of(), *(search.best_detections for search in searches)])


class _ImageSearch:
    """The state of one image's search."""

    def __init__(self, candidates: Sequence[ScaleCandidate], long_side_px: int, threshold: float) -> None:
        self._candidates = candidates
        self._long_side_px = long_side_px
        self._threshold = threshold
        self._results: list[tuple[float, float]] = []  # Evidence, then the top score as a tie-breaker.
        self.best_detections = Detections.of()

    def add_result(self, candidate: ScaleCandidate, detections: Detections) -> None:
        margin_sum = float((self._compute_margins(detections) ** _MARGIN_EXPONENT).sum())
        # More tiles give more chances of a false positive.
        tiles_per_side = max(1.0, self._long_side_px / (candidate.tile_px or self._long_side_px))
        result = (margin_sum / math.sqrt(tiles_per_side), float(detections.score.max(initial=0)))
        if not self._results or result > max(self._results):
            self.best_detections = detections
        self._results.append(result)

    def _compute_margins(self, detections: Detections) -> Floats:
        """How far each confident score exceeds the threshold, or the score of a parent if that is higher.

        A parent is a much larger box of the best coarser scale that covers the detection. Fine tiles turn
        the corners and textures of a large object into confident detections, which are not evidence.
        """
        confident = detections[detections.score > self._threshold]
        parents = self.best_detections[self.best_detections.score > self._threshold]
        parents = parents[np.argsort(-parents.score)[:_MAX_PARENT_COUNT]]
        baselines = np.full(len(confident), self._threshold)
        box_areas = compute_areas(confident.boxes)
        for box, score in zip(parents.boxes, parents.score, strict=True):
            is_covered = (
                compute_areas(intersect_boxes(confident.boxes, box)) >= _PART_MIN_COVERAGE * box_areas
            )
            is_part = is_covered & (box_areas < _PART_MAX_AREA_RATIO * compute_areas(box))
            baselines[is_part] = baselines[is_part].clip(score)
        return np.asarray(confident.score - baselines).clip(0)

    def get_next_candidate(self) -> ScaleCandidate | None:
        """None when the search is complete.

        The finest tiles take about three quarters of the time. They are skipped if a coarser scale has a
        confident detection and the evidence has since dropped below `_SKIP_EVIDENCE_RATIO` of that scale's.
        """
        remaining = self._candidates[len(self._results) :]
        if self._results and len(remaining) == 1 and remaining[0].tile_px:
            best_evidence, top_score = max(self._results)
            is_confident = top_score >= (1 + self._threshold) / 2
            if is_confident and self._results[-1][0] < _SKIP_EVIDENCE_RATIO * best_evidence:
                return None
        return remaining[0] if remaining else None
