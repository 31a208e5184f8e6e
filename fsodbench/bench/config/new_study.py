"""Writing a study file for a directory of labelled images."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fsodbench.analysis.metrics.sizes import COCO_BINS, MIN_OBJECTS, compute_box_area, compute_quantile_edges
from fsodbench.data.boxes import compute_usable_mask
from fsodbench.data.datasets import open_dataset
from fsodbench.data.sampling.shots import sample_shots
from fsodbench.data.sampling.splits import ClassSplit, resolve_split
from fsodbench.data.transforms.scale import choose_scale
from fsodbench.errors import StudyError

_METHODS = ("meta_rcnn", "ffa", "xqsa", "proto_rcnn")


def new_study(
    data: str | Path,
    novel: Sequence[str],
    out: str | Path,
    *,
    base: Sequence[str] = (),
    shots: int = 10,
    train: str | None = None,
    test: str | None = None,
) -> Path:
    """Write a study, with an image size, tiles and size bins chosen from the training labels.

    The base classes default to every other class that has `shots` usable objects; a comment lists the rest.
    """
    data = Path(data)
    out = Path(out)
    if out.exists():
        raise StudyError(f"{out} exists; choose another name for `out`.")
    if not novel:
        raise StudyError("`novel` must name at least one novel class.")
    images = open_dataset(data, train=train, test=test).train
    split = resolve_split(ClassSplit("1", tuple(base), tuple(novel)), images.classes, all_other_base=True)
    object_counts = np.bincount(
        images.objects.label[compute_usable_mask(images.objects)], minlength=len(images.classes)
    )
    rare_classes = (
        [] if base else [name for name in split.base if object_counts[images.classes.index(name)] < shots]
    )
    base_classes = [name for name in split.base if name not in rare_classes]
    images = images.with_classes([*base_classes, *split.novel])
    sample_shots(images, images.classes, shots, seed=0)

    scale = choose_scale(images)
    bin_membership = COCO_BINS.compute_membership(
        compute_box_area(images.objects.boxes[images.objects.label >= len(base_classes)]), "box"
    )
    has_sparse_bin = (
        bin_membership.sum(axis=1).min() < MIN_OBJECTS
        and len(compute_quantile_edges(images.objects, 3, "box")) == 2
    )
    name = data.resolve().name
    dataset = {
        "name": name,
        "path": Path(os.path.relpath(data.resolve(), out.resolve().parent)).as_posix(),
        "train": train,
        "test": test,
        "novel": split.novel,
        "base": base_classes,
        "tile_px": scale.tile_px,
    }
    query_size = {"short_side_px": scale.input_px, "long_side_px": scale.input_px}
    top_level_keys = {
        "title": f"Few-shot detection on {name}",
        "recipe": "laptop",
        "shots": [shots],
        "seeds": [0, 1, 2],
    }
    blocks = [
        _format_table(None, top_level_keys | {"methods": _METHODS}),
        _format_table("dataset", dataset)
        + (
            f"# Left out, with under {shots} objects: {_format_value(rare_classes)}\n" if rare_classes else ""
        ),
        _format_table("scoring", {"rule": "coco", "sizes": "terciles" if has_sparse_bin else "coco"}),
        _format_table("settings.laptop.query", query_size),
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("\n".join(blocks), encoding="utf-8")
    return out


def _format_table(name: str | None, entries: Mapping[str, object]) -> str:
    lines = [f"{key} = {_format_value(value)}\n" for key, value in entries.items() if value is not None]
    return (f"[{name}]\n" if name else "") + "".join(lines)


def _format_value(value: object) -> str:
    """JSON's strings, numbers and lists are valid TOML, except for the DEL character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
