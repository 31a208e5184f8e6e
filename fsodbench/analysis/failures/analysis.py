"""`fsodbench errors`: every table of the failure explorer, for one or two methods on one test set."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fsodbench.analysis.cross_validation import choose_score_threshold
from fsodbench.analysis.failures import summaries
from fsodbench.analysis.failures.outcomes import match_at_iou50, tabulate_detections, tabulate_outcomes
from fsodbench.analysis.metrics.matching import Convention
from fsodbench.analysis.readers.image_index import ImageIndex
from fsodbench.analysis.scoring import ScoringOptions, resolve_detections
from fsodbench.data.imaging.images import find_images
from fsodbench.errors import UserError
from fsodbench.types import Detections, ImageSet, Ints, Objects


@dataclass(frozen=True, eq=False)
class MethodOutput:
    """What one method computed on the test set. Only a model can give more than `detections`."""

    detections: Detections
    proposals: Detections | None = None
    # By image index and label: a map that covers the image, scaled so that its maximum is 255.
    maps: dict[tuple[int, int], NDArray[np.uint8]] = field(default_factory=dict)
    map_kind: str = ""  # `attention`, or `class_score` for a method without attention.


@dataclass(frozen=True, eq=False)
class ErrorAnalysis:
    """Each table starts with the column `method`. `docs/errors.md` describes the others."""

    title: str
    truth: ImageSet
    convention: Convention
    outputs: dict[str, MethodOutput]
    thresholds: dict[str, float]  # By method: the minimum score in `class_errors` and `confusion`.
    notes: list[str]
    objects: pd.DataFrame
    detections: pd.DataFrame
    class_errors: pd.DataFrame
    confusion: pd.DataFrame
    precision_recall: pd.DataFrame
    proposal_recall: pd.DataFrame


def analyse_errors(
    truth: str | Path | ImageSet,
    detections: str | Path | Detections,
    other: str | Path | Detections | None = None,
    *,
    images: str | Path | None = None,
    threshold: float | None = None,
    **scoring: Any,
) -> ErrorAnalysis:
    """The errors of `detections`, and of `other` if it is given. `scoring` is as for `score`.

    `images` is a directory in which to look for the image files that are not beside `truth`. By default,
    `threshold` is each method's score with the highest mean F1.
    """
    title = Path(truth).resolve().name if isinstance(truth, str | Path) else "Detections"
    truth, convention, _, notes = ScoringOptions(**scoring).prepare_truth(truth)
    sources = [detections] if other is None else [detections, other]
    outputs = {
        name: MethodOutput(resolve_detections(source, truth, notes))
        for name, source in zip(_name_methods(sources), sources, strict=True)
    }
    truth = locate_images(truth, images) if images else truth
    return build_analysis(title, truth, convention, outputs, threshold, notes)


def _name_methods(sources: Sequence[object]) -> list[str]:
    """The files' stems or, if those are equal, their directories' names. Otherwise A and B."""
    paths = [Path(source).absolute() for source in sources if isinstance(source, str | Path)]
    for names in ([path.stem for path in paths], [path.parent.name for path in paths]):
        if len(set(names)) == len(sources):
            return names
    return ["A", "B"][: len(sources)]


def locate_images(truth: ImageSet, directory: str | Path) -> ImageSet:
    """`truth`, with each missing image path replaced by the one file of that name under `directory`."""
    files = find_images(directory)
    index = ImageIndex(ImageSet((), tuple(files), Objects.of()))
    images = list(truth.images)
    for position, image in enumerate(images):
        if image.path is None and len(candidates := index.list_candidates(image.name)) == 1:
            images[position] = replace(image, path=files[candidates[0]].path)
    return replace(truth, images=tuple(images))


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not math.isfinite(threshold):
        raise UserError(f"`threshold` must be a finite score, got {threshold}.")


def build_analysis(
    title: str,
    truth: ImageSet,
    convention: Convention,
    outputs: Mapping[str, MethodOutput],
    threshold: float | None,
    notes: Sequence[str],
    sampled_images: Ints | None = None,
) -> ErrorAnalysis:
    """`sampled_images` are those that have proposals, and so the only ones that `proposal_recall` counts."""
    check_threshold(threshold)
    image_indices = np.arange(len(truth.images))
    is_sampled = np.isin(image_indices, image_indices if sampled_images is None else sampled_images)
    thresholds = {}
    parts: dict[str, list[pd.DataFrame]] = {}
    for method, output in outputs.items():
        detections = output.detections
        matches = match_at_iou50(truth, detections, convention)
        thresholds[method] = (
            choose_score_threshold(matches, detections)[0] if threshold is None else threshold
        )
        confident = detections[detections.score >= thresholds[method]]
        confident_outcomes = tabulate_outcomes(match_at_iou50(truth, confident, convention), confident)
        method_tables = {
            "objects": tabulate_outcomes(matches, detections),
            "detections": tabulate_detections(truth, detections),
            "class_errors": summaries.count_class_errors(confident_outcomes, matches),
            "confusion": summaries.count_confusions(confident_outcomes),
            "precision_recall": summaries.compute_precision_recall(matches, detections),
            "proposal_recall": summaries.compute_proposal_recall(
                matches, detections, output.proposals, is_sampled
            ),
        }
        for name, table in method_tables.items():
            table.insert(0, "method", method)
            parts.setdefault(name, []).append(table)
    tables = {name: pd.concat(frames, ignore_index=True) for name, frames in parts.items()}
    return ErrorAnalysis(title, truth, convention, dict(outputs), thresholds, list(notes), **tables)
