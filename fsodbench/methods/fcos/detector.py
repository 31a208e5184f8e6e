"""FCOS on a map for each class. With `Towers`, it is the AAF framework (Le Jeune and Mokraoui, 2022)."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import torch
from pydantic import PositiveInt
from torch import Tensor

from fsodbench.errors import StudyError
from fsodbench.methods.aggregator import Aggregator
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.boxes import concatenate_boxes, postprocess_detections, select_top_boxes
from fsodbench.methods.contract import (
    Batch,
    BoxBatch,
    FewShotDetector,
    Images,
    Make,
    Memory,
    Pyramid,
    Support,
)
from fsodbench.methods.fcos import dense, targets
from fsodbench.methods.fcos.head import Towers
from fsodbench.methods.fcos.shared_head import SharedTowers
from fsodbench.methods.fusion import Fusion
from fsodbench.methods.ops.backend import get_backend
from fsodbench.methods.registry import register

_CANDIDATES_PER_DETECTION = 10  # From each level, for each detection that is kept.
_CELLS_PER_DETECTION = 5  # Likewise, the cells that `SharedTowers` matches to the classes.


@register("detector", "fcos")
class FCOS(FewShotDetector):
    """A level finds objects whose farthest side is up to `reach_strides` away; the last has no limit.

    With `window_cells`, a training step sees only a window of that many cells a side on each level. Most of
    the finest level is plain background, and the aggregator and head would run on it once for each class.
    `balanced` weighs the loss by object and not by cell, so that large objects do not dominate it.
    """

    revision = 2
    slots = ("backbone", "aggregator", "fusion", "head", "detector")
    inference_settings = ("score_threshold", "nms_iou")

    def __init__(
        self,
        backbone: Backbone,
        aggregator: Aggregator,
        fusion: Fusion,
        head: Towers,
        *,
        reach_strides: float = 8.0,
        window_cells: PositiveInt | None = None,
        balanced: bool = False,
        score_threshold: float = 0.05,
        nms_iou: float = 0.6,
    ) -> None:
        super().__init__()
        self.has_fusion = type(fusion) is not Fusion
        if not (aggregator.per_class or self.has_fusion):
            raise StudyError(
                "FCOS has no per-class weights, so it cannot tell classes apart with this aggregator alone; "
                'set fusion.kind = "product" or "nlf", or use an aggregator that makes a map for each class.'
            )
        if fusion.output_width != backbone.channels:
            raise StudyError(f"{type(fusion).__name__} changes the number of channels, so it needs R-CNN.")
        self.backbone = backbone
        self.aggregator = aggregator
        self.fusion = fusion
        self.head = head
        self.window_cells = window_cells
        self.balanced = balanced
        self.score_threshold = score_threshold
        self.nms_iou = nms_iou
        self.size_ranges = targets.compute_size_ranges(backbone.strides, reach_strides)

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        backbone = make("backbone")
        aggregator = make("aggregator", backbone.channels, len(backbone.strides), classes)
        fusion, head = make("fusion", backbone.channels), make("head", backbone.channels, backbone.strides)
        detector: Self = make("detector", backbone, aggregator, fusion, head)
        return detector

    @torch.no_grad()
    def add_classes(self, support: Support) -> None:
        self.aggregator.add_classes(self.backbone.encode(support.take_first_shots()))

    def encode(self, support: Support) -> Memory:
        features = self.backbone.encode(support)
        fusion = {"vectors": features.compute_channel_gates()} if self.has_fusion else {}
        return Memory(features.labels, self.aggregator.encode(features), fusion)

    def _fuse_levels(self, levels: Pyramid, memory: Memory) -> Pyramid:
        """[B, G, C, H, W] -> [B * N, C, H, W]"""
        if self.has_fusion:
            vectors = memory.fusion["vectors"][:, :, None, None].unbind(dim=1)
            levels = [
                self.fusion(x.movedim(2, -1), p).movedim(-1, 2) for x, p in zip(levels, vectors, strict=True)
            ]
        return [x.flatten(0, 1).contiguous(memory_format=torch.channels_last) for x in levels]

    def _condition_chunks(
        self, aggregate: Callable[[dict[str, Tensor]], Pyramid], memory: Memory, class_size: int
    ) -> Iterator[tuple[Pyramid, Tensor]]:
        """The fused levels and the labels of each chunk of classes, if one class takes `class_size` elements.

        A chunk is small enough for a CPU's cache, or for 80 classes to fit on a GPU.
        """
        shared = None if self.aggregator.per_class else aggregate(memory.aggregator)
        chunk_size = max(1, (2**21 if memory.labels.is_cpu else 2**27) // class_size)
        for chunk in memory.split_classes(chunk_size):
            yield self._fuse_levels(shared or aggregate(chunk.aggregator), chunk), chunk.labels

    def _condition_cells(self, query: Pyramid, memory: Memory, indices: list[Tensor]) -> Iterator[Pyramid]:
        aggregate = partial(self.aggregator.forward_cells, query, indices=indices)
        is_dense = type(self.aggregator).forward_cells is Aggregator.forward_cells
        class_size = query[0].numel() if is_dense else indices[0].numel() * self.backbone.channels
        return (levels for levels, _ in self._condition_chunks(aggregate, memory, class_size))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        memory = self.encode(batch.support)
        query = self.backbone(batch.images)
        cells = targets.assign_cells(
            query, self.backbone.strides, self.size_ranges, batch.targets, batch.images.extents
        )
        windows = query
        if self.window_cells:
            windows, cells = targets.crop_windows(query, cells, self.window_cells, batch.targets.seeds)
        object_ways = (batch.targets.labels[..., None] == memory.labels).max(dim=2).indices
        if isinstance(self.head, SharedTowers):
            condition_cells = partial(self._condition_cells, windows, memory)
            return self.head.compute_losses(
                query, windows, condition_cells, cells, batch.targets, object_ways, self.balanced
            )
        levels = self._fuse_levels(self.aggregator(windows, memory.aggregator), memory)
        return dense.compute_losses(self.head, levels, cells, batch.targets.boxes, object_ways, self.balanced)

    def _find_candidates(self, query: Pyramid, memory: Memory) -> BoxBatch:
        limit = _CANDIDATES_PER_DETECTION * self.max_detections
        if isinstance(self.head, SharedTowers):
            condition_cells = partial(self._condition_cells, query, memory)
            cell_limit = _CELLS_PER_DETECTION * self.max_detections
            candidates = self.head.find_candidates(
                query, condition_cells, memory.labels, self.score_threshold, cell_limit
            )
            return select_top_boxes(candidates, len(query) * limit)
        by_level: list[list[BoxBatch]] = [[] for _ in query]
        for levels, labels in self._condition_chunks(
            self.aggregator.for_query(query), memory, query[0].numel()
        ):
            for level, maps in enumerate(levels):
                by_level[level].append(
                    dense.decode_level(self.head, maps, level, self.score_threshold, labels)
                )
        return concatenate_boxes([select_top_boxes(concatenate_boxes(parts), limit) for parts in by_level])

    def detect(self, images: Images, memory: Memory) -> BoxBatch:
        with get_backend().route_operators():
            candidates = self._find_candidates(self.backbone(images), memory)
        return postprocess_detections(candidates, images, self.nms_iou, self.max_detections)
