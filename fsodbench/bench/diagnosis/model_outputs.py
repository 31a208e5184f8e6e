"""A trained model's proposals and attention maps on test images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fsodbench.analysis.failures.analysis import MethodOutput
from fsodbench.bench.attention.extractor import AttentionExtractor
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.threads import ProgressCallback
from fsodbench.data.transforms.augment import View
from fsodbench.data.transforms.tiling import TileConfig
from fsodbench.methods.boxes import restore_original_pixels
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.types import Detections, Floats, ImageInfo, ImageSet, Ints

_MAPPED_DETECTIONS = 5  # An image has maps for the classes of its objects and of this many top detections.


class _SuppressionRecorder(TorchFunctionMode):
    """Records the boxes [R, 4] that survive each non-maximum suppression, in all rows of its batch."""

    def __init__(self) -> None:
        super().__init__()
        self.survivors: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.ops.fsodbench.select_boxes.default:
            self.survivors.append(gather_rows(args[0], result.clamp(min=0))[result >= 0])
        return result


def find_proposals(predictor: Predictor, image: ImageInfo) -> Floats | None:
    """The regions [R, 4] that the model classifies, in the image's pixels.

    None unless it `selects_proposals_by_nms`. A class-conditioned RPN gives those of all classes.
    """
    if not predictor.model.selects_proposals_by_nms:
        return None
    images = predictor.loader.load_images([View.from_image(image, predictor.query_size)])
    with _SuppressionRecorder() as recorder:
        predictor.detect(images, predictor.runtime.select_backend())
    if len(recorder.survivors) < 2:
        return None
    boxes = torch.cat(recorder.survivors[:-1])
    return restore_original_pixels(boxes[None].float(), images)[0].double().cpu().numpy()


def compute_model_output(
    extractor: AttentionExtractor,
    truth: ImageSet,
    tiles: TileConfig | None,
    detections: Detections,
    image_indices: Ints,
    progress: ProgressCallback,
) -> MethodOutput:
    """The stored `detections`, with proposals and maps for the images at `image_indices`."""
    output = MethodOutput(detections)
    proposals = []
    for completed, index in enumerate(image_indices.tolist(), 1):
        scene = truth.with_images([index])
        image_detections = detections[detections.image == index]
        top_labels = image_detections.label[np.argsort(-image_detections.score)[:_MAPPED_DETECTIONS]]
        labels = np.union1d(scene.objects.label, top_labels).tolist()
        inputs = (tiles.tile_images(scene).tiles if tiles else scene).images
        for tile in inputs:
            if (boxes := find_proposals(extractor.predictor, tile)) is not None:
                zeros = np.zeros(len(boxes))
                proposals.append(Detections.of(zeros + index, zeros, boxes + _get_offset(tile) * 2, zeros))
        if labels:
            kind, maps = _compute_scene_maps(extractor, scene.images[0], inputs, labels)
            output = replace(output, map_kind=kind)
            output.maps.update(zip([(index, label) for label in labels], maps.numpy(), strict=True))
        progress(completed, len(image_indices))
    return replace(output, proposals=Detections.concatenate(proposals) if proposals else None)


def _get_offset(tile: ImageInfo) -> tuple[int, int]:
    return tile.window[:2] if tile.window else (0, 0)


def _compute_scene_maps(
    extractor: AttentionExtractor, scene: ImageInfo, tiles: Sequence[ImageInfo], labels: list[int]
) -> tuple[str, Tensor]:
    """The kind of map, and bytes [labels, H, W] that cover `scene`. Overlapping tiles give their maximum."""
    scene_maps = None
    for tile in tiles:
        results = extractor.extract_maps(tile, labels, torch.tensor([[0.0, 0.0, tile.width, tile.height]]))
        kind = "attention" if "attention" in results[0].query_maps else "class_score"
        maps = torch.stack([result.query_maps[kind] for result in results]).float()
        height, width = maps.shape[1:]
        scales = (width / tile.width, height / tile.height)
        left, top = (round(offset * scale) for offset, scale in zip(_get_offset(tile), scales, strict=True))
        right = round(scene.width * scales[0]) - left - width
        bottom = round(scene.height * scales[1]) - top - height
        maps = F.pad(maps, (left, right, top, bottom))
        scene_maps = maps if scene_maps is None else scene_maps.maximum(maps)
    assert scene_maps is not None
    peaks = scene_maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    return kind, (255 * scene_maps / peaks).clamp(0, 255).round().byte()
