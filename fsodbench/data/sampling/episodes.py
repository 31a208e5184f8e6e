"""Sampling the queries and supports of each training step, as a function of the seed and the step."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from fsodbench.data.sampling.closeups import Closeups, make_closeup
from fsodbench.data.sampling.copy_paste import make_collage
from fsodbench.data.sampling.training_sets import IGNORED, TrainingSet
from fsodbench.data.transforms.augment import Augmentation, View, sample_flips, sample_view
from fsodbench.data.transforms.crops import Crop, Cropping
from fsodbench.data.transforms.resize import QuerySize
from fsodbench.types import Floats, Ints, Objects

_BATCHES_PER_SORT_BLOCK = 8
_MAX_TEST_SHOTS = 30


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """`queries` selects shuffled epochs, epochs batched by aspect ratio, or images of the ways."""

    batch: PositiveInt = 8
    ways: PositiveInt | Literal["all"] = "all"
    support_shots: PositiveInt = 1  # Or fewer, if a class has fewer.
    queries: Literal["shuffled", "by_shape", "by_class"] = "shuffled"
    augment: Augmentation = field(default_factory=Augmentation)
    closeups: Closeups | None = None


@dataclass(frozen=True)
class Query:
    view: View
    boxes: Floats
    labels: Ints
    ignored: Floats
    seed: int


@dataclass(frozen=True)
class Supports:
    labels: list[int]
    crops: list[Crop]  # The same number for each label, label by label.


@dataclass(frozen=True)
class Episode:
    queries: list[Query]
    supports: Supports


@dataclass(frozen=True)
class Episodes:
    """`episodes[step]` is that step's episode."""

    data: TrainingSet
    sampling: Sampling
    size: QuerySize
    cropping: Cropping
    seed: int

    def __getitem__(self, step: int) -> Episode:
        rng = np.random.default_rng([self.seed, 0, step])
        objects = self.data.images.objects
        class_count = len(self.data.images.classes)
        batch = self.sampling.batch
        way_count = class_count if self.sampling.ways == "all" else min(self.sampling.ways, class_count)
        ways = rng.permutation(class_count)
        if self.sampling.queries == "by_class":
            images = [int(rng.choice(self.data.images_by_class[ways[i % way_count]])) for i in range(batch)]
        else:
            images = self._select_epoch_images(step)
            present = np.concatenate(
                [objects.label[self.data.images.get_object_rows(image)] for image in images]
            )
            ways = ways[np.argsort(~np.isin(ways, present), kind="stable")]
        ways = np.sort(ways[:way_count])

        pools = [self.data.supports[label] for label in ways]
        shots = min(self.sampling.support_shots, *map(len, pools))
        augment = self.sampling.augment
        crops = [
            self._make_crop(row, sample_flips(augment, rng) if augment.flip_supports else (False, False))
            for pool in pools
            for row in rng.permutation(pool)[:shots].tolist()
        ]
        closeups = self.sampling.closeups
        if closeups and rng.random() < closeups.share:
            sampled_pools = [pools[way] for way in np.resize(rng.permutation(way_count), closeups.batch)]
            queries = [
                self._sample_closeup_query(int(rng.choice(pool)), ways, closeups, rng)
                for pool in sampled_pools
            ]
        else:
            rngs = (np.random.default_rng([self.seed, 1, step, i]) for i in range(batch))
            queries = [
                self._sample_full_image_query(image, ways, query_rng)
                for image, query_rng in zip(images, rngs, strict=True)
            ]
        return Episode(queries, Supports(ways.tolist(), crops))

    def build_all_supports(self) -> Supports:
        """All shots of every class, up to 30. A class with fewer shots than the others repeats them."""
        shots = min(max(map(len, self.data.supports)), _MAX_TEST_SHOTS)
        crops = [
            self._make_crop(row) for pool in self.data.supports for row in np.resize(pool, shots).tolist()
        ]
        return Supports(list(range(len(self.data.supports))), crops)

    def list_whole_images(self) -> list[Query]:
        """Every image once, not augmented, with the objects of all classes."""
        images = self.data.images
        ways, rng = np.arange(len(images.classes)), np.random.default_rng(self.seed)
        return [
            _make_query(
                View.from_image(image, self.size), images.objects[images.get_object_rows(index)], ways, rng
            )
            for index, image in enumerate(images.images)
        ]

    def _select_epoch_images(self, step: int) -> list[int]:
        images = self.data.images.images
        batch = self.sampling.batch
        batch_count = _BATCHES_PER_SORT_BLOCK if self.sampling.queries == "by_shape" else 1
        block, position = divmod(step, batch_count)
        epochs, offsets = np.divmod(np.arange(batch_count * batch) + block * batch_count * batch, len(images))
        orders = {
            epoch: np.random.default_rng([self.seed, 2, epoch]).permutation(len(images))
            for epoch in set(epochs.tolist())
        }
        indices = [int(orders[epoch][offset]) for epoch, offset in zip(epochs.tolist(), offsets, strict=True)]
        shapes = [(images[i].width > images[i].height, offset) for offset, i in enumerate(indices)]
        return [indices[offset] for _, offset in sorted(shapes)[position * batch : (position + 1) * batch]]

    def _sample_full_image_query(self, image: int, ways: Ints, rng: np.random.Generator) -> Query:
        objects = self.data.images.objects[self.data.images.get_object_rows(image)]
        boxes = objects.boxes[np.isin(objects.label, ways)]
        view = sample_view(self.data.images.images[image], boxes, self.size, self.sampling.augment, rng)
        return _make_query(view, objects, ways, rng)

    def _sample_closeup_query(
        self, row: int, ways: Ints, settings: Closeups, rng: np.random.Generator
    ) -> Query:
        images = self.data.images
        index = int(images.objects.image[row])
        image = images.images[index]
        closeup_index = int(rng.integers(settings.per_object))
        scale = self.size.compute_scale(image.height, image.width)
        view = make_closeup(image, images.objects.boxes[row], closeup_index, scale, settings)
        objects = images.objects[images.get_object_rows(index)]
        query = _make_query(view, objects, ways, rng, ignore_truncated=True)
        if not settings.paste:
            return query
        collage = make_collage(view, self.data, self.size, view.transform_boxes(objects.boxes)[0], settings)
        added = [patch for patch in collage.patches if patch.label in ways.tolist()]
        boxes = np.vstack([query.boxes, *(patch.destination for patch in added)])
        labels = np.append(query.labels, np.array([patch.label for patch in added], np.int64))
        return replace(query, view=collage, boxes=boxes, labels=labels)

    def _make_crop(self, row: int, flips: tuple[bool, bool] = (False, False)) -> Crop:
        image = self.data.images.images[self.data.images.objects.image[row]]
        x1, y1, x2, y2 = self.data.images.objects.boxes[row].tolist()
        return Crop(
            image, (x1, y1, x2, y2), self.cropping, self.size.compute_scale(image.height, image.width), flips
        )


def _make_query(
    view: View, objects: Objects, ways: Ints, rng: np.random.Generator, ignore_truncated: bool = False
) -> Query:
    boxes, visible = view.transform_boxes(objects.boxes)
    in_episode = np.isin(objects.label, ways)  # Objects of classes outside the episode are background.
    kept = in_episode & visible
    ignored = (objects.label == IGNORED) | (in_episode & ~visible & ignore_truncated)
    ignored &= (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return Query(view, boxes[kept], objects.label[kept], boxes[ignored], int(rng.integers(2**62)))
