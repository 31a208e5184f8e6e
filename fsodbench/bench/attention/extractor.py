"""Attention maps of one model, aligned with their query and support images."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.bench.attention.query_overlap import record_feature_query_maps
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.data.transforms.augment import View
from fsodbench.methods.aggregator import TapKey, get_aggregator
from fsodbench.methods.contract import Boxes, Size, Support
from fsodbench.types import ImageInfo

_MAP_SIDE = 96


def compute_map_size(size: Size) -> Size:
    return max(1, round(size[0] * _MAP_SIDE / max(size))), max(1, round(size[1] * _MAP_SIDE / max(size)))


def align_grid(grid: Tensor, cell_px: float, size: Size) -> Tensor:
    """Resample `grid` to a small map that covers exactly an input of `size`, without its padding."""
    axes = [
        (torch.arange(count) + 0.5) / count * extent / (cells * cell_px) * 2 - 1
        for count, extent, cells in zip(compute_map_size(size), size, grid.shape, strict=True)
    ]
    points = torch.stack(torch.meshgrid(axes[1], axes[0], indexing="xy"), dim=-1)
    return F.grid_sample(grid[None, None].cpu(), points[None], padding_mode="border", align_corners=False)[
        0, 0
    ]


def compute_coverage(boxes: Tensor, extent: tuple[float, float], grid: Size) -> Tensor:
    """[boxes, H, W]: the fraction of each cell that each box covers, on a `grid` that spans `extent`."""
    fractions: list[Tensor] = []
    for axis, (length, cells) in enumerate(zip(extent[::-1], grid[::-1], strict=True)):
        edges = torch.arange(cells + 1)
        low, high = (boxes[:, axis::2].cpu() * cells / length).T[..., None]
        fractions.append((high.minimum(edges[1:]) - low.maximum(edges[:-1])).clamp(min=0))
    return fractions[1][:, :, None] * fractions[0][:, None, :]


@dataclass(frozen=True)
class AttentionResult:
    """A model's maps and detections for one query and one class."""

    query_maps: dict[str, Tensor]  # By kind.
    point_map: Tensor | None  # Over the class's supports, from the chosen point.
    # The fraction of attention from the class's boxes, by query stride and support stride.
    cross_level_attention: dict[tuple[int, int], float]
    detections: Boxes


def iterate_display_maps(
    result: AttentionResult, feature_queries: Tensor | None, shots: int
) -> Iterator[tuple[str, str, int, int, Tensor]]:
    """Side, kind, index, shot and values of each map to display, for the query and the first `shots`."""
    for kind, values in result.query_maps.items():
        if kind in ("features", "assigned"):
            values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
        yield "query", kind, 0, 0, values
    if result.point_map is not None:
        yield "support", "point_attention", 0, 0, result.point_map
    for shot, maps in enumerate(() if feature_queries is None else feature_queries[:shots]):
        yield from (("support", "feature_query", index, shot, values) for index, values in enumerate(maps))


class AttentionExtractor:
    """A model without an aggregator has only maps of its class scores."""

    def __init__(self, predictor: Predictor, support: Support) -> None:
        self.predictor = predictor
        self.support = support
        self.model = predictor.model
        self.loader = predictor.loader
        self.memory = predictor.memory
        self.aggregator = get_aggregator(self.model)
        self.backbone: Any = getattr(self.model, "backbone", None)

    @cached_property
    def _support_cells(self) -> list[int]:
        with torch.no_grad(), self.loader.runtime.activate():
            return [x.shape[-1] for x in self.backbone.encode(self.support.take([0])).levels]

    def _compute_support_cell_px(self, level: int, cells: int) -> int:
        return int(self.backbone.strides[level]) * (self._support_cells[level] // cells)

    def _align_to_support(self, grid: Tensor, level: int) -> Tensor:
        return align_grid(grid, self._compute_support_cell_px(level, len(grid)), self.support.crops.sizes[0])

    def extract_feature_query_maps(self, label: int) -> Tensor | None:
        """[K, queries, height, width]: the attention of each of a class's learned queries in each support."""
        if not (recorded := record_feature_query_maps(self.model, self.support, label, self.loader.runtime)):
            return None
        maps, level = recorded
        return torch.stack([torch.stack([self._align_to_support(x, level) for x in shot]) for shot in maps])

    @torch.no_grad()
    def extract_maps(self, image: ImageInfo, labels: list[int], boxes: Tensor) -> list[AttentionResult]:
        """One result per entry of `labels`. `boxes` are in image pixels; the first's centre is the point."""
        view = View.from_image(image, self.predictor.query_size)
        images = self.loader.load_images([view])
        aggregator = self.aggregator
        (detections,) = self.predictor.detect(images)
        is_per_class = aggregator is not None and aggregator.per_class
        taps: dict[TapKey, Tensor] = {}
        if aggregator is not None:
            memory = self.memory[torch.tensor(labels)] if is_per_class else self.memory
            with self.loader.runtime.activate(), aggregator.tap.record_maps() as taps:
                aggregator(self.backbone(images), memory.aggregator)
        detections = Boxes(detections.boxes.cpu(), detections.scores.cpu(), detections.labels.cpu())
        resized = boxes * torch.tensor([view.size[1] / image.width, view.size[0] / image.height] * 2)
        ways = range(len(labels)) if is_per_class else labels
        return [
            self._build_result(taps, way, label, view, resized, detections)
            for way, label in zip(ways, labels, strict=True)
        ]

    def _build_result(
        self, taps: dict[TapKey, Tensor], way: int, label: int, view: View, boxes: Tensor, detections: Boxes
    ) -> AttentionResult:
        strides = self.backbone.strides if taps else ()
        point = (boxes[0, :2] + boxes[0, 2:]) / 2
        maps: dict[str, list[Tensor]] = defaultdict(list)
        point_maps = []
        cross_level_attention = {}
        for (kind, level, support_level), recorded in taps.items():
            stride = strides[level]
            weights = recorded[0].cpu()
            if kind != "pairs":
                maps[kind].append(
                    align_grid(weights[way] if kind == "attention" else weights, stride, view.size)
                )
                continue
            pairs = weights[way]  # [H, W, h, w]
            rows, columns, _, cells = pairs.shape
            extent = cells * self._compute_support_cell_px(support_level, cells)
            # A query cell's attention to the class is the sum of its weights on the supports' objects.
            on_object = compute_coverage(self.support.boxes[label], (extent, extent), (cells, cells)).mean(
                dim=0
            )
            maps["attention"].append(align_grid((pairs * on_object).sum(dim=(2, 3)), stride, view.size))
            from_point = pairs[
                min(int(point[1] // stride), rows - 1), min(int(point[0] // stride), columns - 1)
            ]
            point_maps.append(self._align_to_support(from_point * cells**2, support_level))
            inside = compute_coverage(boxes, (rows * stride, columns * stride), (rows, columns)).amax(dim=0)
            cross_level_attention[stride, strides[support_level]] = float(
                (pairs.sum(dim=(2, 3)) * inside).sum() / inside.sum()
            )

        query_maps = {kind: sum(parts, torch.zeros(())) / len(strides) for kind, parts in maps.items()}
        is_class = detections.labels == label
        box_coverage = compute_coverage(
            detections.boxes[is_class], (view.image.height, view.image.width), compute_map_size(view.size)
        )
        query_maps["class_score"] = F.pad(
            box_coverage * detections.scores[is_class, None, None], (0, 0, 0, 0, 0, 1)
        ).amax(dim=0)
        point_map = sum(point_maps, torch.zeros(())) / len(strides) if point_maps else None
        return AttentionResult(query_maps, point_map, cross_level_attention, detections)
