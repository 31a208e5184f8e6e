"""The label budget of each training stage. Training receives only these sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from fsodbench.data.boxes import compute_usable_mask
from fsodbench.data.sampling.shots import list_ignored_rows
from fsodbench.errors import DataError
from fsodbench.types import ImageSet, Ints

OtherObjects = Literal["ignore", "background"]
IGNORED = -1  # The label of an ignore region: a known box whose class is withheld.
_MAX_SUPPORT_POOL_SIZE = 200


@dataclass(frozen=True, eq=False)
class TrainingSet:
    images: ImageSet

    @property
    def is_partly_labelled(self) -> bool:
        """Whether a region without a label or an ignore region may still hold an object of a class."""
        return self.images.is_partly_labelled

    @cached_property
    def supports(self) -> list[Ints]:
        """For each class, the rows of up to 200 objects that are eligible as supports.

        The first object of each image has priority, so that one dense image cannot fill the pool.
        """
        objects = self.images.objects
        pools = []
        allowed = compute_usable_mask(objects)
        for label in range(len(self.images.classes)):
            rows = np.flatnonzero(allowed & (objects.label == label))
            is_first_in_image = np.isin(
                np.arange(len(rows)), np.unique(objects.image[rows], return_index=True)[1]
            )
            pools.append(
                rows[np.sort(np.argsort(~is_first_in_image, kind="stable")[:_MAX_SUPPORT_POOL_SIZE])]
            )
        return pools

    @cached_property
    def images_by_class(self) -> list[Ints]:
        objects = self.images.objects
        return [np.unique(objects.image[objects.label == label]) for label in range(len(self.images.classes))]


def build_base_set(train: ImageSet, base: Sequence[str], other_objects: OtherObjects) -> TrainingSet:
    """Every image with a base object. Novel objects are removed, so they are trained as background."""
    images = train.with_classes(base)
    if not base:
        return TrainingSet(images)
    return _restrict_labels(images, np.flatnonzero(~images.objects.crowd), other_objects)


def build_shot_set(
    train: ImageSet, rows: Ints, other_objects: OtherObjects, negatives: Sequence[int] = ()
) -> TrainingSet:
    """The shots' images, labelled with the shots alone, and any `negatives`: images without objects.

    A published list may name a difficult object. Its flag is cleared, so that it is a support like any shot.
    """
    difficult = train.objects.difficult.copy()
    difficult[rows] = False
    train = replace(train, objects=replace(train.objects, difficult=difficult))
    return _restrict_labels(train, rows, other_objects, negatives)


def _restrict_labels(
    images: ImageSet, rows: Ints, other_objects: OtherObjects, negatives: Sequence[int] = ()
) -> TrainingSet:
    objects = images.objects[np.concatenate([rows, list_ignored_rows(images, rows, other_objects)])]
    objects.label[len(rows) :] = IGNORED
    restricted = TrainingSet(
        replace(images, objects=objects).with_images(
            np.union1d(objects.image[: len(rows)], np.array(negatives, np.int64))
        )
    )
    for name, pool in zip(images.classes, restricted.supports, strict=True):
        if not len(pool):
            raise DataError(
                f"{name!r} has no usable object in the training images; remove it from the split."
            )
    return restricted
