"""Predicting and profiling an MMDetection model, with results in the built-in methods' formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fsodbench.analysis.storage.archive import archive_changed_rows
from fsodbench.analysis.storage.results import find_results
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.threads import ProgressCallback
from fsodbench.bench.profiling import cost
from fsodbench.bench.profiling.contention import time_alone
from fsodbench.data.datasets import read_labels
from fsodbench.data.export.writers import check_output, write_predictions
from fsodbench.data.imaging.images import find_images, load_image
from fsodbench.errors import UserError, format_unknown_name
from fsodbench.methods.external.mmdetection import open_detector
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

_PROFILED_IMAGES = 8
_REPEATS = 16


@dataclass(frozen=True)
class PredictionSummary:
    images: int
    detections: int
    classes: tuple[str, ...]
    unused_keys: list[str]  # Of the checkpoint.


def predict_mmdet(
    config: str | Path,
    checkpoint: str | Path,
    images: str | Path,
    out: str | Path,
    *,
    subset: str | None = None,
    classes: Sequence[str] = (),
    overwrite: bool = False,
    device: str = "auto",
    python: str | Path | None = None,
    progress: ProgressCallback = lambda completed, total: None,
) -> PredictionSummary:
    """Write a COCO file of detections on an image, a directory, or a dataset's `subset`.

    `python`, by default this interpreter, must have MMDetection installed. It runs the config and the model.
    """
    check_output(Path(out), "coco", overwrite=overwrite)
    image_infos = _list_images(Path(images), subset)
    parts = [Detections.of()]
    with open_detector(Path(config), Path(checkpoint), classes, device, python) as model:
        for index, image in enumerate(image_infos):
            labels, boxes, scores = model.detect_objects(load_image(image))
            parts.append(Detections.of([index] * len(labels), labels, boxes, scores))
            progress(index + 1, len(image_infos))
    detections = Detections.concatenate(parts)
    write_predictions(
        ImageSet(model.classes, tuple(image_infos), Objects.of()), detections, Path(out), overwrite=overwrite
    )
    return PredictionSummary(len(image_infos), len(detections), model.classes, model.unused_keys)


def profile_mmdet(
    config: str | Path,
    checkpoint: str | Path,
    images: str | Path,
    *,
    subset: str | None = None,
    classes: Sequence[str] = (),
    device: str = "auto",
    python: str | Path | None = None,
    study: str | Path | None = None,
    label: str | None = None,
) -> dict[str, Any]:
    """A row of `cost.csv`, measured as in a study: at batch size 1, from resized pixels to detections.

    With `study` and the `label` of detections imported into it, the row joins that study's table.
    """
    if (study is None) != (label is None):
        raise UserError("--study and --label must be given together.")
    results = find_results(study) if study else None
    if results and label not in (
        imported := {run.method for run in results.list_runs() if run.source == "imported"}
    ):
        raise UserError(
            f"{format_unknown_name('imported label', str(label), imported)} Run `fsodbench import` first."
        )
    image_infos = _list_images(Path(images), subset)
    indices = np.unique(np.linspace(0, len(image_infos) - 1, _PROFILED_IMAGES).astype(int))
    with open_detector(Path(config), Path(checkpoint), classes, device, python) as model:
        threads = cost.STUDY_THREADS if results else None
        measured = model.measure_cost([load_image(image_infos[index]) for index in indices], threads)
        times_ms, is_alone = time_alone(lambda: model.time_images(_REPEATS), model.read_usage)
    height, width = np.median(measured["sizes"], axis=0)
    row = {
        "method": label or Path(config).stem,
        "classes": len(model.classes),
        "height": int(height),
        "width": int(width),
        **measured["parameters"],
        "gmacs": float(np.mean(measured["macs"])) / 1e9,
        **cost.summarize_latency(times_ms),
        "timed_alone": is_alone,
        "peak_memory_mb": (measured["working_bytes"] + measured["weight_bytes"]) / 2**20,
        "proposals": measured["proposals"],
        "device": measured["gpu_name"] or Runtime("cpu", "fp32").describe_hardware(),
        "threads": measured["threads"],
        "precision": "fp32",  # mmcv's operators have no bfloat16.
    }
    if results:
        with results.begin_transaction() as staged:
            archive_changed_rows(staged, "cost", pd.DataFrame([row]), ["method"])
            rows = [
                other for other in staged.read_table("cost").to_dict("records") if other["method"] != label
            ]
            added = {"dataset": results.info.dataset} | cost.clear_contended_timings(row)
            staged.write_table("cost", pd.DataFrame([*rows, added], dtype=object))
    return row


def _list_images(path: Path, subset: str | None) -> Sequence[ImageInfo]:
    return find_images(path) if subset is None else read_labels(path, subset=subset)[0].images
