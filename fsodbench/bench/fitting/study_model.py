"""A study's trained model, with the supports and notes that make it a complete model file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.stages import list_supports, restore_for_inference
from fsodbench.bench.jobs.tasks import MODEL
from fsodbench.bench.planning.trained_runs import plan_trained_runs
from fsodbench.data.transforms.scale import find_modal_size
from fsodbench.errors import UserError
from fsodbench.methods.io.model_file import SavedModel
from fsodbench.methods.io.tensor_file import read_tensors
from fsodbench.store import Store


def load_study_model(
    study: str | Path,
    method: str | None = None,
    split: str | None = None,
    shots: int | str | None = None,
    seed: int | None = None,
    **options: Any,
) -> SavedModel:
    """The model of one run, on the CPU. The arguments are those of `plan_trained_runs`."""
    plan, runs = plan_trained_runs(study, [method] if method else [], split, shots, seed, **options)
    runs = [run for run in runs if run.method == method] or runs
    if len(runs) > 1:
        raise UserError(f"Choose one of {', '.join(run.method for run in runs)} with --method.")
    (run,) = runs
    jobs = plan.runs[run]
    spec = jobs.inference
    classes = spec.shots.images.classes
    weights, _ = read_tensors(Store().get_job_directory(jobs.last_training.key) / MODEL)
    saved = restore_for_inference(spec.settings, classes, weights, spec.max_detections)
    train = plan.data.splits[run.split].train
    long_sides = [max(image.width, image.height) for image in train.images]
    notes = {
        "method": run.method,
        "image_px": int(np.median(long_sides)),
        "image_range_px": [min(long_sides), max(long_sides)],
        "image_size_px": find_modal_size(train),
    }
    if spec.tiles:
        notes |= {"tile_px": spec.tiles.size_px, "tile_overlap": spec.tiles.overlap}
    support = Loader(None, Runtime("cpu", "fp32")).load_support(
        list_supports(spec.settings, spec.shots), classes
    )
    return replace(saved, support=support, notes=notes)
