"""The attention job: example heatmaps, and scores of the maps against the true boxes."""

import hashlib
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from fsodbench.bench.attention.extractor import (
    AttentionExtractor,
    AttentionResult,
    compute_coverage,
    iterate_display_maps,
)
from fsodbench.data.boxes import compute_usable_mask
from fsodbench.data.transforms.crops import Crop
from fsodbench.data.transforms.resize import read_pixels
from fsodbench.types import ImageSet

REVISION = 1
TABLES = ("maps", "boxes", "map_scores", "level_draw")
_DISPLAYED_EXAMPLES = 3
_SCORED_EXAMPLES = 40
_DISPLAYED_SUPPORTS = 2
_DISPLAYED_BOXES = 10


def select_examples(truth: ImageSet, novel_count: int) -> list[tuple[int, int]]:
    """(image index, novel label) pairs, round-robin over the classes and independent of any model."""
    objects = truth.objects[compute_usable_mask(truth.objects)]
    labels = range(len(truth.classes) - novel_count, len(truth.classes))
    by_class = [
        [(int(image), label) for image in np.unique(objects.image[objects.label == label])]
        for label in labels
    ]
    return [pair for round_pairs in zip_longest(*by_class) for pair in round_pairs if pair][:_SCORED_EXAMPLES]


def write_maps(
    extractor: AttentionExtractor, truth: ImageSet, novel_count: int, crops: Sequence[Crop], directory: Path
) -> None:
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
    arrays: dict[str, Any] = {}
    shot_count = len(crops) // len(truth.classes)
    for example, (index, label) in enumerate(select_examples(truth, novel_count)):
        image = truth.images[index]
        objects = truth.objects[truth.get_object_rows(index)]
        class_objects = objects[(objects.label == label) & compute_usable_mask(objects)]
        boxes = torch.tensor(
            class_objects.boxes[np.argsort(-class_objects.area_px, kind="stable")], dtype=torch.float32
        )
        # The control is the nearest earlier class that is not in the image, so mostly another novel one.
        preceding_labels = np.roll(np.arange(len(truth.classes)), -label)[:0:-1]
        absent_labels = [other for other in preceding_labels if other not in objects.label]
        result, *control = extractor.extract_maps(image, [label, *map(int, absent_labels[:1])], boxes)
        rows["map_scores"] += _score_maps(result, control, boxes, (image.height, image.width))
        rows["level_draw"] += [
            {"query_stride": query, "support_stride": support, "share": fraction}
            for (query, support), fraction in result.cross_level_attention.items()
        ]
        if example >= _DISPLAYED_EXAMPLES:
            continue

        query_file = _save_image(read_pixels(image), directory)
        x, y = ((boxes[0, :2] + boxes[0, 2:]) / 2).tolist()
        common = {"example": example, "class": truth.classes[label], "point_x": x, "point_y": y}
        supports = [
            _save_image(crop.render_pixels(), directory)
            for crop in crops[label * shot_count :][: min(shot_count, _DISPLAYED_SUPPORTS)]
        ]
        for side, kind, map_index, shot, values in iterate_display_maps(
            result, extractor.extract_feature_query_maps(label), len(supports)
        ):
            image_file = query_file if side == "query" else supports[shot]
            key = f"map{len(arrays)}"
            arrays[key] = values.numpy()
            rows["maps"].append(
                common | {"side": side, "kind": kind, "index": map_index, "picture": image_file, "array": key}
            )
        top_detections = [
            column[:_DISPLAYED_BOXES].tolist()
            for column in (result.detections.labels, result.detections.boxes, result.detections.scores)
        ]
        true_boxes = zip(objects.label, objects.boxes.tolist(), [np.nan] * len(objects), strict=True)
        rows["boxes"] += [
            {"example": example, "picture": query_file, "class": truth.classes[name]}
            | dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))
            | {"score": score}
            for name, box, score in (*true_boxes, *zip(*top_detections, strict=True))
        ]
    np.savez_compressed(directory / "maps.npz", **arrays)
    for name, table in rows.items():
        pd.DataFrame(table).to_parquet(directory / f"{name}.parquet")


def _score_maps(
    result: AttentionResult, control: Sequence[AttentionResult], boxes: Tensor, size: tuple[int, int]
) -> list[dict[str, Any]]:
    rows = []
    for kind in sorted(result.query_maps.keys() & {"attention", "class_score"}):
        row_count, column_count = result.query_maps[kind].shape
        inside = compute_coverage(boxes, size, (row_count, column_count)).amax(dim=0)
        # An all-zero map scores at chance level.
        fractions = [
            float((values * inside).sum() / values.sum() if values.sum() > 0 else inside.mean())
            for values in (entry.query_maps[kind] for entry in (result, *control))
        ]
        other = fractions[1] if control else np.nan
        rows.append(
            {"kind": kind, "inside": fractions[0], "chance": float(inside.mean()), "other_class": other}
        )
    return rows


def _save_image(pixels: Tensor, directory: Path) -> str:
    """The file name is a digest of `pixels`, so methods that display the same image write one file."""
    array = np.ascontiguousarray(pixels.permute(1, 2, 0).to(torch.uint8).numpy())
    name = f"{hashlib.sha256(array.data).hexdigest()[:16]}.jpg"
    Image.fromarray(array).save(directory / name, quality=90)
    return name
