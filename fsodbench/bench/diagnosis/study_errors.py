"""`fsodbench errors` for a study: the errors of one run of one or two of its methods."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fsodbench.analysis.failures.analysis import (
    ErrorAnalysis,
    MethodOutput,
    build_analysis,
    check_threshold,
    locate_images,
)
from fsodbench.analysis.metrics.matching import Convention
from fsodbench.analysis.storage.results import Results, Run, find_results
from fsodbench.bench.attention.extractor import AttentionExtractor
from fsodbench.bench.diagnosis.model_outputs import compute_model_output
from fsodbench.bench.jobs.tasks import load_predictor
from fsodbench.bench.monitoring.progress import create_progress_display, show_progress
from fsodbench.bench.planning.plan import Plan, plan_study
from fsodbench.bench.planning.request import Request, resolve_study
from fsodbench.bench.planning.trained_runs import select_split
from fsodbench.bench.results.result_index import read_key_rows
from fsodbench.errors import UserError
from fsodbench.store import Store


def analyse_study_errors(
    study: str | Path,
    method: str,
    other: str | None = None,
    *,
    split: str | None = None,
    shots: int | str | None = None,
    seed: int | None = None,
    results: str | Path | None = None,
    threshold: float | None = None,
    model_images: int = 500,
    quiet: bool = False,
    **options: Any,
) -> ErrorAnalysis:
    """The errors of `method`, and of `other`, by default at the largest shot count and the first seed.

    `study` is a name or a file, `options` go to `plan_study`, and `results` is what `run` had as `out`. The
    stored models compute proposals and maps on `model_images` evenly spaced test images. If `study` is a
    results directory, no model is used, and the images are searched for in `data`.
    """
    check_threshold(threshold)
    if model_images < 0:
        raise UserError(f"`model_images` must be at least 0, got {model_images}.")
    is_directory = (Path(study) / "study.json").is_file()
    if not (results or is_directory) and any(options.get(name) for name in ("dev", "recipe", "dataset")):
        results = resolve_study(Request(study=study, **options)).name
    stored = find_results(results or study)
    runs = _select_runs(stored, [method] if other is None else [method, other], split, shots, seed)
    first_run, info = runs[0], stored.info
    outputs = {run.method: MethodOutput(stored.read_detections(run)) for run in runs}
    title = f"{info.name}, split {first_run.split}, {first_run.shots} shots, seed {first_run.seed}"
    convention = Convention.from_protocol(info.protocol)
    if is_directory:
        truth = stored.read_truth(first_run.split)
        # The stored paths are relative to a directory that is not recorded.
        truth = replace(truth, images=tuple(replace(image, path=None) for image in truth.images))
        truth = locate_images(truth, options["data"]) if options.get("data") else truth
        notes = ["Proposals and attention maps need the study's name or file, not its results directory."]
        return build_analysis(title, truth, convention, outputs, threshold, notes)

    measured_runs = [run for run in runs if run.source == "measured"]
    if measured_runs:
        options |= {"methods": [run.method for run in measured_runs], "shots": [first_run.shots]}
    plan = plan_study(study, seeds=[first_run.seed], **options)
    if plan.protocol.test_images != info.protocol.test_images:
        raise UserError(
            f"The results in {stored.directory} are of other test images or labels than this study reads. "
            "Pass the --data of that run, or that directory as the study."
        )
    source = plan.data.splits[first_run.split]
    image_count = len(source.test.images)
    indices = np.unique(np.linspace(0, image_count - 1, min(model_images, image_count)).round().astype(int))
    model_runs = [run for run in measured_runs if model_images and _has_scored_model(plan, stored, run)]
    notes = [
        f"{run.method} has no proposals or maps: the store has no model that gave its detections."
        for run in runs
        if model_images and run not in model_runs
    ]
    if model_runs and len(indices) < image_count:
        notes.append(
            f"The maps and the recall by stage cover {len(indices):,} of the {image_count:,} images; "
            "--model-images sets that count."
        )
    for run in model_runs:
        jobs = plan.runs[run]
        model_directory = Store().get_job_directory(jobs.last_training.key)
        extractor = AttentionExtractor(*load_predictor(jobs.inference, model_directory, plan.runtime))
        with create_progress_display(quiet) as display, show_progress(display, run.method) as progress:
            outputs[run.method] = compute_model_output(
                extractor, source.test, source.tiles, outputs[run.method].detections, indices, progress
            )
    sampled_images = indices if model_runs else None
    return build_analysis(title, source.test, convention, outputs, threshold, notes, sampled_images)


def _select_runs(
    results: Results, methods: list[str], split: str | None, shots: int | str | None, seed: int | None
) -> list[Run]:
    """Each method's current run in one cell. The defaults are among the cells that all the methods have."""
    if len(set(methods)) < len(methods):
        raise UserError(f"Both methods are {methods[0]!r}; name two different ones, or only one.")
    for method in methods:
        results.require_current_method(method)
    split = select_split(split, results.info.splits)
    runs = {run.key: run for run in results.list_current_runs() if run.split == split}
    common_cells = [
        (run.shots, run.seed)
        for run in runs.values()
        if all((method, split, run.shots, run.seed) in runs for method in methods)
    ]
    cells = [
        cell
        for cell in common_cells
        if (shots is None or str(shots) == str(cell[0])) and seed in (None, cell[1])
    ]
    if not cells:
        available = "; ".join(dict.fromkeys(f"--shots {cell[0]} --seed {cell[1]}" for cell in common_cells))
        raise UserError(
            f"{results.directory} has no such run of {' and '.join(methods)} in split {split}. "
            f"Available: {available or 'none'}."
        )
    shot_count, seed = max(cells, key=lambda cell: (-1 if cell[0] == "all" else cell[0], -cell[1]))
    return [runs[method, split, shot_count, seed] for method in methods]


def _has_scored_model(plan: Plan, results: Results, run: Run) -> bool:
    """Whether the store has the plan's model of `run`, and the stored detections came from that model."""
    jobs = plan.runs.get(run)
    stored_key = read_key_rows(results).get(run.key, {}).get("key")
    return jobs is not None and jobs.score.key == stored_key and Store().is_done(jobs.last_training.key)
