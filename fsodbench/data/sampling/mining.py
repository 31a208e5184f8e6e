"""Pseudo-labelling the unannotated novel objects in the base images with a fine-tuned model."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from fsodbench.data.boxes import compute_iou
from fsodbench.data.sampling.training_sets import IGNORED, TrainingSet
from fsodbench.types import Detections, ImageSet, Objects

_SAME_OBJECT_IOU = 0.5
_Score = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class Mining:
    """Pseudo-label the base images once, then train on them and on the shots."""

    steps: PositiveInt = 1200
    lr: PositiveFloat = 0.002
    sure: _Score = 0.4  # Minimum score of a pseudo-label.
    unsure: _Score = 0.1  # Minimum score of an ignore region.


def select_mining_images(base: TrainingSet, shots: TrainingSet) -> ImageSet:
    """The base images that contain no shot."""
    shot_images = set(shots.images.images)
    return base.images.with_images(
        [i for i, image in enumerate(base.images.images) if image not in shot_images]
    )


def build_mined_set(
    shots: TrainingSet, base_images: ImageSet, detections: Detections, mining: Mining
) -> TrainingSet:
    """The shots, plus `base_images` with their labels and pseudo-labels from the novel `detections`."""
    novel = detections[
        (detections.label >= len(base_images.classes)) & (detections.score >= min(mining.sure, mining.unsure))
    ]
    mined = _suppress_duplicates(novel, base_images)
    labels = np.where(mined.score >= mining.sure, mined.label, IGNORED)
    added = Objects.concatenate([base_images.objects, Objects.of(mined.image, labels, mined.boxes)])
    # A difficult object is trained on but is never a support, so the shots remain the only supports.
    added = replace(added, image=added.image + len(shots.images.images), difficult=np.ones(len(added), bool))
    objects = Objects.concatenate([shots.images.objects, added])
    return TrainingSet(
        replace(shots.images, images=shots.images.images + base_images.images, objects=objects)
    )


def _suppress_duplicates(detections: Detections, labelled_images: ImageSet) -> Detections:
    """The detections that overlap neither a labelled object nor a higher-scoring detection of any class."""
    detections = detections[np.argsort(-detections.score, kind="stable")]
    kept = [Detections.of()]
    for image in np.unique(detections.image):
        image_detections = detections[detections.image == image]
        labelled_boxes = labelled_images.objects.boxes[labelled_images.get_object_rows(image)]
        overlaps = compute_iou(
            image_detections.boxes[:, None], np.vstack([labelled_boxes, image_detections.boxes])
        )
        kept.append(
            image_detections[np.tril(overlaps, len(labelled_boxes) - 1).max(axis=1) < _SAME_OBJECT_IOU]
        )
    return Detections.concatenate(kept)
