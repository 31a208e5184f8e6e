"""Labelled images and detections, as columns of NumPy arrays.

Boxes are `xyxy` in the pixels of the EXIF-oriented image, with the annotation file's coordinates.
No one-pixel shift is applied; the VOC evaluator adds its extra pixel when it scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """One image, or one tile of a scene."""

    id: str | int  # The dataset's id: opaque, and unique within an image set.
    name: str  # The file name, by which images of different files are matched.
    width: int
    height: int
    path: Path | None = None  # None when only annotations were found.
    window: tuple[int, int, int, int] | None = None  # A tile's `xyxy` region of the file at `path`.


@dataclass(frozen=True, eq=False)
class _Rows:
    image: Ints  # [M] index into the image list
    label: Ints  # [M] index into the class list
    boxes: Floats  # [M, 4]

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Ints | Bools | slice) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The rows of one or more parts, in order."""
        return cls(
            *(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls))
        )


@dataclass(frozen=True, eq=False)
class Objects(_Rows):
    """Ground-truth objects, in the order in which they were read."""

    difficult: Bools
    crowd: Bools
    area_px: Floats  # The file's `area` where it has one, else width times height.

    @classmethod
    def of(
        cls,
        image: ArrayLike = (),
        label: ArrayLike = (),
        boxes: ArrayLike = (),
        difficult: ArrayLike = False,
        crowd: ArrayLike = False,
        area_px: ArrayLike | None = None,
    ) -> Self:
        """Build objects from array-like columns. Scalars are broadcast."""
        corners = np.asarray(boxes, np.float64).reshape(-1, 4)
        areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1) if area_px is None else area_px

        def to_column(values: ArrayLike, dtype: type) -> NDArray[Any]:
            return np.broadcast_to(np.asarray(values, dtype), len(corners)).copy()

        return cls(
            to_column(image, np.int64),
            to_column(label, np.int64),
            corners,
            to_column(difficult, np.bool_),
            to_column(crowd, np.bool_),
            to_column(areas, np.float64),
        )


@dataclass(frozen=True, eq=False)
class Detections(_Rows):
    """Scored boxes. `image` and `label` index the image set that they are scored against."""

    score: Floats

    @classmethod
    def of(
        cls, image: ArrayLike = (), label: ArrayLike = (), boxes: ArrayLike = (), score: ArrayLike = ()
    ) -> Self:
        """Build detections from array-like columns."""
        corners = np.asarray(boxes, np.float64).reshape(-1, 4)
        return cls(
            np.asarray(image, np.int64), np.asarray(label, np.int64), corners, np.asarray(score, np.float64)
        )


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images and their objects. An image without objects is a negative."""

    classes: tuple[str, ...]
    images: tuple[ImageInfo, ...]
    objects: Objects
    category_ids: dict[str, str | int] = field(default_factory=dict)  # By class name, if the format has ids.
    format: str = ""  # Of the annotation files, such as `coco`, `voc` or `dota-v1.5`; empty if unknown.
    parent_category_ids: dict[str, str | int] = field(default_factory=dict)  # Listed categories, not classes.
    # Maps each duplicate id of an image or class in the annotation file to its canonical id.
    image_id_aliases: dict[str | int, str | int] = field(default_factory=dict)
    category_id_aliases: dict[str | int, str | int] = field(default_factory=dict)
    # The EXIF orientation of each image whose boxes were converted from its stored pixels.
    converted_orientations: dict[Path, int] = field(default_factory=dict)
    is_partly_labelled: bool = False  # Its images hold unlabelled objects of `classes`, at unknown locations.

    def get_object_rows(self, image: int) -> Ints:
        """The rows of `objects` that belong to the image at index `image`."""
        order, starts = self._rows_by_image
        return order[starts[image] : starts[image + 1]]

    @cached_property
    def _rows_by_image(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.objects.image, kind="stable")
        return order, np.searchsorted(self.objects.image[order], np.arange(len(self.images) + 1))

    def with_images(self, indices: Ints | Sequence[int]) -> Self:
        """The subset of images at the distinct `indices`, in that order, with their objects."""
        new_indices = np.full(len(self.images), -1)
        new_indices[np.asarray(indices, np.int64)] = np.arange(len(indices))
        reindexed = replace(self.objects, image=new_indices[self.objects.image])
        return replace(
            self, images=tuple(self.images[i] for i in indices), objects=reindexed[reindexed.image >= 0]
        )

    def with_classes(self, names: Sequence[str]) -> Self:
        """Labels that index `names`; objects of other classes are dropped and every image is kept."""
        new_indices = np.array(
            [names.index(name) if name in names else -1 for name in self.classes], np.int64
        )
        reindexed = replace(self.objects, label=new_indices[self.objects.label])
        return replace(self, classes=tuple(names), objects=reindexed[reindexed.label >= 0])

    def with_objects(self, rows: Ints | Bools | slice) -> Self:
        """The subset of objects at `rows`; every image is kept."""
        return replace(self, objects=self.objects[rows])


@dataclass(frozen=True, slots=True)
class Problem:
    """A defect in a dataset, and how it was handled."""

    file: str
    line: int | None
    message: str
    data_dropped: bool = False  # Whether an image or an object was excluded because of it.


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test images with one class list."""

    format: str
    train: ImageSet
    test: ImageSet
    problems: tuple[Problem, ...] = ()
