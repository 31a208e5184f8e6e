"""The tensors that a detector receives and returns. Import them from `fsodbench.methods.contract`.

Shapes use B images, N ways, K shots, C channels, H W the query grid, h w the support grid, R regions.
A label indexes the model's class list, which holds the base classes and then the novel ones.

Each batch type stores padded tensors, whose shapes do not depend on values, and also offers per-image views.
Reading a view makes the host wait for a GPU, so a step that does is not captured as a CUDA graph.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.data.transforms.resize import read_pixels
from fsodbench.methods.ops.padding import stack_padded, stack_rows
from fsodbench.methods.ops.structures import map_tensors
from fsodbench.types import ImageInfo

Pyramid = list[Tensor]  # Finest level first.
Size = tuple[int, int]  # Height, width.


@dataclass(frozen=True)
class Images:
    """Resized images: as pixels or, where the backbone's trunk is frozen, as that trunk's outputs."""

    extents: Tensor  # [B, 2]: each image's width and height, without padding.
    original_extents: Tensor  # [B, 2]: the same before resizing.
    pixel_batch: Tensor | None = None  # [B, 3, height, width], RGB from 0 to 255, padded with zeros.
    map_batches: tuple[Tensor, ...] = ()  # One [B, C, H, W] for each of the trunk's outputs.
    is_padded: bool = False  # Whether `pixel_batch` may hold padding.
    get_sources: Callable[[], Sequence[ImageInfo]] | None = None  # The files that they came from.

    @classmethod
    def of(cls, pixels: Sequence[Tensor], original_sizes: Sequence[Size] | None = None) -> Self:
        """Images from pixels, each [3, height, width]. By default they were not resized."""
        sizes = [(image.shape[1], image.shape[2]) for image in pixels]
        if not sizes:
            return cls.from_sizes([], [])
        batch = stack_padded(pixels)
        images = map_tensors(cls.from_sizes(sizes, original_sizes or sizes), lambda x: x.to(batch.device))
        return replace(images, pixel_batch=batch, is_padded=len(set(sizes)) > 1)

    @classmethod
    def from_sizes(cls, sizes: Sequence[Size], original_sizes: Sequence[Size]) -> Self:
        """Images without content."""
        extents, originals = (
            torch.tensor([size[::-1] for size in x], dtype=torch.float32).view(-1, 2)
            for x in (sizes, original_sizes)
        )
        return cls(extents, originals)

    def __len__(self) -> int:
        return len(self.extents)

    @property
    def sizes(self) -> list[Size]:
        return [(int(height), int(width)) for width, height in self.extents.tolist()]

    @property
    def original_sizes(self) -> list[Size]:
        return [(int(height), int(width)) for width, height in self.original_extents.tolist()]

    @property
    def pixels(self) -> Sequence[Tensor]:
        """Each image without its padding: [3, height, width]."""
        if self.pixel_batch is None:
            return ()
        if not self.is_padded:
            return self.pixel_batch.unbind()
        return [
            x[:, :height, :width] for x, (height, width) in zip(self.pixel_batch, self.sizes, strict=True)
        ]

    def transform_pixels(self, transform: Callable[[Tensor], Tensor], multiple: int = 1) -> Tensor:
        """`transform(pixel_batch)`, with zeros outside each image and sides padded to a `multiple`."""
        assert self.pixel_batch is not None
        batch = transform(self.pixel_batch)
        height, width = batch.shape[2:]
        if self.is_padded:
            widths, heights = self.extents[..., None, None, None].unbind(dim=1)
            rows, columns = (torch.arange(side, device=batch.device) for side in (height, width))
            batch = batch * ((rows[:, None] < heights) & (columns < widths))
        if height % multiple or width % multiple:
            batch = F.pad(batch, (0, -width % multiple, 0, -height % multiple))
        return batch.contiguous(memory_format=torch.channels_last)

    def load_originals(self) -> list[Tensor]:
        """Each image or tile at its original resolution, not augmented: [3, height, width], on the CPU."""
        if self.get_sources is None:
            return [x.cpu() for x in self.pixels]
        return [read_pixels(image) for image in self.get_sources()]

    def take(self, indices: Sequence[int]) -> Self:
        indices = list(indices)
        taken = map_tensors(self, lambda x: x[indices])
        get_sources = self.get_sources
        return replace(
            taken, get_sources=get_sources and (lambda: [get_sources()[index] for index in indices])
        )


@dataclass(frozen=True)
class Support:
    """K square crops of each of N classes."""

    crops: Images  # N * K of them, class by class.
    boxes: Tensor  # [N, K, 4]: the object within its crop.
    labels: Tensor  # [N]
    sides_px: Tensor | None = None  # [N, K]: the square root of each object's area in a query, if known.
    class_names: tuple[str, ...] = ()  # Of all the model's classes, indexed by label.
    source_boxes: Tensor | None = None  # [N, K, 4]: the object within `crops.load_originals()`.
    visible_boxes: Tensor | None = None  # [N, K, 4]: the part of each crop that is not padding, if known.

    def take_first_shots(self) -> Self:
        return self.take(range(len(self.labels)), [0])

    def take(self, ways: Sequence[int], shots: Sequence[int] | None = None) -> Self:
        shot_count = self.boxes.shape[1]
        ways = list(ways)
        shots = list(range(shot_count) if shots is None else shots)
        crops = self.crops.take([way * shot_count + shot for way in ways for shot in shots])
        boxes, sides_px, source_boxes, visible_boxes = map_tensors(
            (self.boxes, self.sides_px, self.source_boxes, self.visible_boxes), lambda x: x[ways][:, shots]
        )
        return type(self)(
            crops, boxes, self.labels[ways], sides_px, self.class_names, source_boxes, visible_boxes
        )


@dataclass(frozen=True)
class SupportFeatures:
    """A support set after the backbone."""

    levels: Pyramid  # Each [N, K, C, h, w].
    strides: tuple[int, ...]
    boxes: Tensor
    labels: Tensor
    visible_boxes: Tensor | None = None

    def compute_channel_gates(self) -> Tensor:
        """The mean, over shots, of the sigmoid of each support's mean feature: [N, levels, C]."""
        return torch.stack([x.mean(dim=(3, 4)) for x in self.levels], dim=2).sigmoid().mean(dim=1)


@dataclass(frozen=True)
class Target:
    """The objects of one query, in its resized pixels."""

    boxes: Tensor  # [M, 4]
    labels: Tensor  # [M]
    ignored: Tensor  # [I, 4]: regions that are neither object nor background.
    seed: int = 0  # Of this query's random choices, so that they do not depend on its batch or rank.


@dataclass(frozen=True)
class Targets(Sequence[Target]):
    """A batch's `Target`s. Padding rows come last; their boxes are zeros, which overlap nothing."""

    boxes: Tensor  # [B, M, 4], with M at least 1.
    labels: Tensor  # [B, M]; -1 in padding rows.
    ignored: Tensor  # [B, I, 4], with I at least 1.
    seeds: Tensor  # [B], for `ops.random.draw_uniform`.

    @classmethod
    def stack(cls, targets: Sequence[Target], box_capacity: int = 1, ignored_capacity: int = 1) -> Self:
        return cls(
            stack_rows([x.boxes for x in targets], box_capacity),
            stack_rows([x.labels for x in targets], box_capacity, -1),
            stack_rows([x.ignored for x in targets], ignored_capacity),
            targets[0].labels.new_tensor([x.seed for x in targets]),
        )

    def count_objects(self) -> Tensor:
        """[B, 1]"""
        return (self.labels >= 0).sum(dim=1, keepdim=True)

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        is_object = self.labels[index] >= 0
        ignored = self.ignored[index][self.ignored[index].any(dim=1)]
        return Target(
            self.boxes[index][is_object], self.labels[index][is_object], ignored, int(self.seeds[index])
        )


@dataclass(frozen=True, init=False)
class Batch:
    images: Images
    targets: Targets
    support: Support
    step: int | Tensor  # The index of the step within its stage.

    def __init__(
        self, images: Images, targets: Sequence[Target], support: Support, step: int | Tensor = 0
    ) -> None:
        targets = targets if isinstance(targets, Targets) else Targets.stack(targets)
        vars(self).update(images=images, targets=targets, support=support, step=step)


@dataclass(frozen=True)
class Boxes:
    """The detections of one image, by descending score, in its original pixels."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


@dataclass(frozen=True)
class BoxBatch(Sequence[Boxes]):
    """Scored boxes of B images. A score of -inf marks a padding row, whose box is finite but arbitrary."""

    boxes: Tensor  # [B, R, 4]
    scores: Tensor  # [B, R]
    labels: Tensor  # [B, R]

    @property
    def is_valid(self) -> Tensor:
        return self.scores > -torch.inf

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        rows = (self.scores[index] > -torch.inf).nonzero()[:, 0]
        return Boxes(self.boxes[index, rows], self.scores[index, rows], self.labels[index, rows])


@dataclass(frozen=True)
class Memory:
    """A support set's encoding: all that detection needs. Every tensor's first axis is the N classes."""

    labels: Tensor
    aggregator: dict[str, Tensor] = field(default_factory=dict)
    fusion: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, Tensor] = field(default_factory=dict)  # For the detector itself.
    rescorer: dict[str, Tensor] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()  # Of all the model's classes, indexed by label. Set by the runner.

    def get_tables(self) -> dict[str, dict[str, Tensor]]:
        """The tensor tables, by the names under which model files store them."""
        return {
            "aggregator": self.aggregator,
            "fusion": self.fusion,
            "state": self.state,
            "rescorer": self.rescorer,
        }

    def __getitem__(self, ways: slice | Tensor) -> Self:
        return map_tensors(
            self, lambda x: x[ways] if isinstance(ways, slice) else x.index_select(0, ways.to(x.device))
        )

    def split_classes(self, chunk_size: int) -> Iterator[Self]:
        return (self[start : start + chunk_size] for start in range(0, len(self.labels), chunk_size))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        tables: dict[str, Any] = {
            name: {key: torch.cat([part.get_tables()[name][key] for part in parts]) for key in table}
            for name, table in parts[0].get_tables().items()
        }
        return replace(parts[0], labels=torch.cat([part.labels for part in parts]), **tables)
