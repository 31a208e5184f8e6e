"""The host side of loading: episode sampling, decoding, augmentation and cache keys.

It needs no model and no device, so it can run in `DataLoader` workers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from fsodbench.bench.engine.inputs.feature_cache import get_feature_cache
from fsodbench.data.digests import compute_file_digest, get_image_path
from fsodbench.data.sampling.episodes import Episodes, Query, Supports
from fsodbench.data.transforms.augment import View
from fsodbench.data.transforms.crops import Crop
from fsodbench.methods.contract import Images, Support, Target, Targets
from fsodbench.methods.ops.padding import round_up, stack_padded
from fsodbench.store import make_key
from fsodbench.types import Floats, ImageInfo

REVISION = 2  # Of decoding, resizing and cropping.
ModelInput = View | Crop
_MEMOISED_INPUTS = 8192
_MEMOISED_CROPS = 2048
_MAX_FIXED_CAPACITY = (
    64  # Padding rows cost GPU time, so larger capacities apply only to the batches that need them.
)


class CacheKeys(list[tuple[str, ...]]):
    """For each input, one key for each member of the trunk; none if the input is not cached."""


@dataclass(frozen=True)
class HostImages:
    """Without a trunk, `images` is complete. With one, the `Loader` adds the maps."""

    images: Images
    padded_size: tuple[int, int]
    keys: CacheKeys
    pixels: dict[int, Tensor]  # By index: inputs that a worker decoded because the cache lacks them.


@dataclass(frozen=True)
class HostSupport:
    crops: HostImages
    boxes: Tensor
    labels: Tensor
    sides_px: Tensor
    source_boxes: Tensor
    visible_boxes: Tensor

    def attach_crops(self, crops: Images, class_names: tuple[str, ...]) -> Support:
        return Support(
            crops, self.boxes, self.labels, self.sides_px, class_names, self.source_boxes, self.visible_boxes
        )


@dataclass(frozen=True)
class HostBatch:
    queries: HostImages
    targets: Targets
    support: HostSupport


class InputReader:
    def __init__(self, member_ids: Sequence[object], multiple: int = 1) -> None:
        """`member_ids` identify the members of the trunk, if there is one. It pads inputs to `multiple`."""
        self.member_ids = member_ids
        self.multiple = multiple
        self.compute_keys = lru_cache(_MEMOISED_INPUTS)(self._compute_keys)
        self._get_crop_box = lru_cache(_MEMOISED_INPUTS)(_compute_crop_box)
        self._get_visible_box = lru_cache(_MEMOISED_INPUTS)(Crop.compute_visible_box)
        self._get_crop_pixels = lru_cache(_MEMOISED_CROPS)(self._load_crop_pixels)
        self._cached_keys: set[tuple[str, ...]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.member_ids, self.multiple)

    def _compute_keys(self, model_input: ModelInput) -> tuple[str, ...]:
        """The cache keys of an input's maps from each member of the trunk, or else of its pixels."""
        description = _describe_input(model_input)
        return tuple(make_key(REVISION, description, member) for member in self.member_ids or [None])

    def is_cached(self, model_input: ModelInput) -> bool:
        """Whether the cache has the input's entries. Those that it has are marked as in use."""
        if not model_input.is_cacheable:
            return False
        keys = self.compute_keys(model_input)
        if (
            keys not in self._cached_keys
            and get_feature_cache().capacity_bytes > 0
            and all([*map(get_feature_cache().touch_entry, keys)])
        ):
            self._cached_keys.add(keys)
        return keys in self._cached_keys

    def _load_crop_pixels(self, crop: Crop) -> Tensor:
        (key,) = self._compute_keys(crop)
        if (entry := get_feature_cache().read_entry(key)) is None:
            get_feature_cache().write_entry(key, entry := [crop.render_pixels()])
        return entry[0]

    def read_images(self, inputs: Sequence[ModelInput], bucket_px: int = 1) -> HostImages:
        """Unless the inputs are equal squares, they are padded to a multiple of `bucket_px`."""
        sizes = [x.size for x in inputs]
        images = Images.from_sizes(sizes, [(x.image.height, x.image.width) for x in inputs])
        has_fixed_size = len({side for size in sizes for side in size}) <= 1
        multiple = self.multiple if has_fixed_size else round_up(bucket_px, self.multiple)
        height, width = (
            round_up(max((size[axis] for size in sizes), default=0), multiple) for axis in (0, 1)
        )
        if self.member_ids:
            keys = CacheKeys(self.compute_keys(x) if x.is_cacheable else () for x in inputs)
            pixels = {
                i: x.render_pixels()
                for i, x in enumerate(inputs)
                if get_worker_info() and not self.is_cached(x)
            }
            return HostImages(images, (height, width), keys, pixels)
        if inputs:
            decoded = [self._get_crop_pixels(x) if isinstance(x, Crop) else x.render_pixels() for x in inputs]
            is_padded = multiple > 1 or len(set(sizes)) > 1
            images = replace(
                images, pixel_batch=stack_padded(decoded, size=(height, width)), is_padded=is_padded
            )
        return HostImages(images, (height, width), CacheKeys(), {})

    def read_support(self, supports: Supports) -> HostSupport:
        crops = supports.crops
        shape = (len(supports.labels), len(crops) // len(supports.labels))
        return HostSupport(
            self.read_images(crops),
            _to_float_tensor([self._get_crop_box(crop) for crop in crops]).view(*shape, 4),
            torch.tensor(supports.labels),
            _to_float_tensor([crop.side_in_query_px for crop in crops]).view(shape),
            _to_float_tensor([crop.source for crop in crops]).view(*shape, 4),
            _to_float_tensor([self._get_visible_box(crop) for crop in crops]).view(*shape, 4),
        )


@dataclass(frozen=True)
class EpisodeReader:
    """Reads one rank's part of each step. With `bucket_px` above 1, shapes come from a small set."""

    reader: InputReader
    episodes: Episodes
    queries: slice
    bucket_px: int

    @cached_property
    def _min_capacities(self) -> list[int]:
        """The most labelled objects, and the most ignored ones, that a query is expected to have."""
        objects, closeups = self.episodes.data.images.objects, self.episodes.sampling.closeups
        labelled, ignored = (
            int(np.bincount(objects.image[rows], minlength=1).max())
            for rows in (objects.label >= 0, objects.label < 0)
        )
        # A close-up adds pasted objects, and ignores the objects that its border cuts.
        counts = (labelled + closeups.paste, ignored + labelled) if closeups else (labelled, ignored)
        return [max(1, min(count, _MAX_FIXED_CAPACITY)) for count in counts]

    def __call__(self, step: int) -> HostBatch:
        episode = self.episodes[step]
        queries = episode.queries[self.queries]
        targets = [create_target(query) for query in queries]
        capacities = [1, 1]
        if self.bucket_px > 1:
            counts = (max(len(x.boxes) for x in queries), max(len(x.ignored) for x in queries))
            capacities = [_grow_capacity(*pair) for pair in zip(self._min_capacities, counts, strict=True)]
        images = self.reader.read_images([query.view for query in queries], self.bucket_px)
        return HostBatch(
            images, Targets.stack(targets, *capacities), self.reader.read_support(episode.supports)
        )


def create_target(query: Query) -> Target:
    boxes, ignored = _to_float_tensor(query.boxes), _to_float_tensor(query.ignored)
    return Target(boxes, torch.from_numpy(query.labels), ignored, query.seed)


def _grow_capacity(capacity: int, count: int) -> int:
    while capacity < count:
        capacity *= 4
    return capacity


def _compute_crop_box(crop: Crop) -> Floats:
    return crop.compute_box()


def _to_float_tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


def _describe_input(value: Any) -> Any:
    """The field values of a view or crop, in order, with each file's digest instead of its name."""
    if isinstance(value, ImageInfo):
        return compute_file_digest(get_image_path(value)), value.window
    if is_dataclass(value):
        return [_describe_input(item) for item in vars(value).values()]
    return [_describe_input(item) for item in value] if isinstance(value, tuple) else value
