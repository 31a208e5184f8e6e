"""From a checkpoint of FPD or of MMFewShot's Meta R-CNN to a model file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fsodbench.data.catalog import CLASSES, NOVEL_CLASSES
from fsodbench.data.directories import list_files
from fsodbench.data.files import format_truncated_list
from fsodbench.data.imaging.images import read_image_info
from fsodbench.data.names import get_base_name
from fsodbench.data.overwrite import check_not_input
from fsodbench.data.transforms.crops import Box, Crop, Cropping
from fsodbench.errors import DataError, UserError
from fsodbench.methods.backbones.caffe import BLOCKS
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import Settings, build_model
from fsodbench.methods.contract import Images, Support
from fsodbench.methods.io.checkpoints import NOVEL_QUERIES, Checkpoint, convert_key, read_checkpoint
from fsodbench.methods.io.model_file import SavedModel, check_output, save_model
from fsodbench.methods.state import get_model_state

_MAX_SHOTS = 30
_QUERIES = "aggregator.queries"
_CLASSIFIER = "head.classifier.weight"


@dataclass(frozen=True)
class Conversion:
    method: str
    depth: int
    classes: tuple[str, ...]  # Base, then novel.
    shots: int  # Supports stored for each class; 0 without the data.
    unused: tuple[str, ...]  # Keys of the checkpoint that the model does not use.
    notes: tuple[str, ...]


def convert(
    checkpoint: Path | str, out: Path | str, *, data: Path | str | None = None, overwrite: bool = False
) -> Conversion:
    """Write a model file. A checkpoint only lists its supports; with `data`, they are cropped and encoded.

    Without `overwrite`, only a conversion of a checkpoint with the same file name and classes is replaced.
    """
    path = Path(checkpoint)
    out = Path(out)
    check_output(out, None, path.name, overwrite=overwrite)
    check_not_input([out], [path])
    stored = read_checkpoint(path)
    tensors = {convert_key(key): x for key, x in stored.tensors.items()}
    if missing := [key for key in (_CLASSIFIER, "backbone.conv1.weight") if key not in tensors]:
        raise UserError(
            f"{path} is not a checkpoint of FPD or Meta R-CNN: it has no {format_truncated_list(missing)}."
        )
    names = _get_class_names(path, stored, len(tensors[_CLASSIFIER]) - 1)
    # COCO's novel classes are interleaved with its base classes; VOC's already come last.
    interleaved = NOVEL_CLASSES["coco"]["1"] if set(names) == set(CLASSES["coco"]) else ()
    order = sorted(range(len(names)), key=lambda label: names[label] in interleaved)
    classes = tuple(names[label] for label in order)
    check_output(out, classes, path.name, overwrite=overwrite)

    is_fpd = any(key.startswith(("aggregator.", "fusion.")) for key in tensors)
    is_coco = not set(names) <= set(CLASSES["voc"]) and set(names) <= set(CLASSES["coco"])
    if _QUERIES in tensors:
        rows = torch.cat([tensors.pop(key) for key in (_QUERIES, NOVEL_QUERIES) if key in tensors])
        tensors[_QUERIES] = rows if len(rows) % len(names) else rows.unflatten(0, (len(names), -1))
    settings = _infer_settings(tensors, is_fpd, is_coco)
    model = build_model(settings.parts, len(classes))
    expected = get_model_state(model)
    errors = [
        f"{key} is missing"
        if key not in tensors
        else f"{key} is {_format_shape(tensors[key])}, not {_format_shape(x)}"
        for key, x in expected.items()
        if key not in tensors or tensors[key].shape != x.shape
    ]
    if errors:
        raise UserError(f"{path} does not fit {'FPD' if is_fpd else 'Meta R-CNN'}: {'; '.join(errors)}.")
    model.load_state_dict({key: _reorder_rows(key, tensors[key], order) for key in expected})

    notes = ["The authors also rescore COCO's novel detections with CLIP; this model does not."] * (
        is_fpd and len(interleaved) > 0
    )
    support = None
    if data is None:
        notes.append("The model has no supports, so it cannot predict yet: convert it with --data.")
    else:
        listed = _read_listed_shots(path, stored, names)
        support = _load_support([listed[label] for label in order], Path(data), settings.support)
        if {len(shots) for shots in listed} != {support.boxes.shape[1]}:
            notes.append(
                f"Each class keeps {support.boxes.shape[1]} supports: its first ones, repeated if it has "
                "fewer. The checkpoint lists other numbers, so scores can differ a little from the authors'."
            )
    # The authors' VOC loader subtracts 1 from xmin and ymin, and their evaluator adds it back.
    offset = int(set(names) <= set(CLASSES["voc"]))
    model_notes = {"converted_from": path.name, "box_offset_px": [offset, offset, 0, 0]}
    save_model(out, SavedModel(model, settings, classes, support, model_notes))
    return Conversion(
        "ffa" if is_fpd else "meta_rcnn",
        settings.parts["backbone"]["depth"],
        classes,
        support.boxes.shape[1] if support else 0,
        tuple(key for key in stored.tensors if convert_key(key) in tensors.keys() - expected.keys()),
        tuple(notes),
    )


def _format_shape(x: Tensor) -> str:
    return " x ".join(map(str, x.shape)) or "a scalar"


def _get_class_names(path: Path, stored: Checkpoint, class_count: int) -> tuple[str, ...]:
    names = stored.meta.get("CLASSES")
    if names is None:  # A bare state dict.
        coco = CLASSES["coco"]
        known = {80: coco, 60: tuple(name for name in coco if name not in NOVEL_CLASSES["coco"]["1"])}
        return known.get(class_count, tuple(f"class {label}" for label in range(class_count)))
    if (
        not isinstance(names, list | tuple)
        or len(set(map(str, names))) != class_count
        or len(names) != class_count
    ):
        raise UserError(f"{path} has a classifier for {class_count} classes, but meta.CLASSES is {names!r}.")
    return tuple(map(str, names))


def _infer_settings(tensors: dict[str, Tensor], is_fpd: bool, is_coco: bool) -> Settings:
    """The `paper` recipe, with the checkpoint's sizes and its authors' preprocessing."""
    block_count = len({key.split(".")[2] for key in tensors if key.startswith("backbone.layer3.")})
    depth = min(BLOCKS, key=lambda depth: abs(BLOCKS[depth][2] - block_count))
    backbone = {"depth": depth, "width": len(tensors["backbone.conv1.weight"])}
    if not is_fpd:
        query = {"short_side_px": 600, "long_side_px": 1000}
        overrides = {"backbone": backbone, "query": query, "support": {"mode": "whole"}}
        return resolve_settings("meta_rcnn", "paper", variant=overrides)
    overrides = {"backbone": backbone}
    if is_coco:
        overrides = {"backbone": backbone | {"pad_to": 32}, "support": {"mode": "fpd_coco"}}
    if _QUERIES in tensors and tensors[_QUERIES].ndim == 3:
        overrides["aggregator"] = {"queries_per_class": tensors[_QUERIES].shape[1]}
    return resolve_settings("ffa", "paper", variant=overrides)


def _reorder_rows(key: str, x: Tensor, order: list[int]) -> Tensor:
    """A head's rows in label `order`. The feature queries are already ordered base, then novel."""
    if key.startswith("head.classifier."):
        return x[[*order, -1]]
    return torch.cat([x.chunk(len(order))[label] for label in order]) if key.startswith("head.") else x


def _read_listed_shots(path: Path, stored: Checkpoint, names: Sequence[str]) -> list[list[tuple[str, Box]]]:
    """The file name and box of each class's supports."""
    listed: dict[int, list[tuple[str, Box]]] = {label: [] for label in range(len(names))}
    try:
        for entry in stored.meta["model_init_ann_cfg"][0]["data_infos"]:
            for (x1, y1, x2, y2), label in zip(entry["ann"]["bboxes"], entry["ann"]["labels"], strict=True):
                box = (float(x1), float(y1), float(x2), float(y2))
                listed[int(label)].append((get_base_name(entry["filename"]), box))
    except (LookupError, TypeError, ValueError):
        raise UserError(f"{path} does not list its supports, so it cannot take them from --data.") from None
    if empty := [name for name, shots in zip(names, listed.values(), strict=True) if not shots]:
        raise UserError(f"{path} lists no supports of {format_truncated_list(empty)}.")
    return list(listed.values())


def _load_support(listed: Sequence[Sequence[tuple[str, Box]]], data: Path, cropping: Cropping) -> Support:
    if not data.is_dir():
        raise DataError(f"There is no dataset directory at {data}.")
    shot_count = min(max(map(len, listed)), _MAX_SHOTS)
    shots = [class_shots[shot % len(class_shots)] for class_shots in listed for shot in range(shot_count)]
    files = {get_base_name(file): Path(file) for file in list_files(data)}
    if missing := sorted({name for name, _ in shots} - files.keys()):
        raise DataError(
            f"{data} lacks {len(missing)} of the checkpoint's support images: "
            f"{format_truncated_list(missing)}."
        )
    crops = [Crop(read_image_info(files[name]), box, cropping) for name, box in shots]
    boxes = torch.tensor(np.array([crop.compute_box() for crop in crops]), dtype=torch.float32)
    pixels = Images.of([crop.render_pixels() for crop in crops])
    return Support(pixels, boxes.view(len(listed), shot_count, 4), torch.arange(len(listed)))
