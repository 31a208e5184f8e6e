"""`fsodbench import`: adding another tool's detections to a study as a method."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from fsodbench.analysis.compare import write_paired_differences
from fsodbench.analysis.metrics.scores import score_run
from fsodbench.analysis.scoring import resolve_detections
from fsodbench.analysis.storage.archive import archive_runs
from fsodbench.analysis.storage.results import Results, Run, Shots, find_results
from fsodbench.data.files import format_truncated_list, read_json
from fsodbench.errors import DataError, UserError, format_unknown_name
from fsodbench.types import ImageSet


def import_detections(
    study: str | Path,
    detections: str | Path | Sequence[str | Path],
    *,
    label: str,
    shots: Shots | Sequence[Shots] | None = None,
    seed: int | Sequence[int] | None = None,
    split: str | None = None,
    base_seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Score detections under the study's protocol, store them as `imported`, and return their scores.

    `shots` and `seed` identify the shot lists that the other tool trained on, which pairs it with the study's
    runs. They default to all of the study's. `detections` is one path, in which `{shots}` and `{seed}` are
    replaced for each run, or a path for each seed of one shot count. Either every run is stored, or none.
    The table's `attrs["notes"]` lists what the reader reported, and `attrs["paths"]` each run's path.
    """
    results = find_results(study)
    label = label.strip()
    info = results.info
    runs = results.list_runs()
    if split is None and len(info.splits) > 1:
        raise UserError(f"The study has the class splits {', '.join(info.splits)}; choose one with --split.")
    split = next(iter(info.splits)) if split is None else split
    if split not in info.splits:
        raise UserError(format_unknown_name("split", split, info.splits))
    shot_counts = _select_values("shots", shots, info.shots)
    seeds = _select_values("seed", seed, info.seeds)
    imported_methods = {run.method for run in runs if run.source == "imported"}
    if not label or not label.isprintable():
        raise UserError(f"--label must be a name on one line, not {label!r}.")
    if label in {*info.methods, *(run.method for run in runs)} - imported_methods:
        raise UserError(f"{label!r} is a method that the study measures; choose another --label.")

    paths = _assign_paths(detections, shot_counts, seeds)
    new_runs = [Run(label, split, *key, base_seed, "imported") for key in paths]
    stored_keys = {run.key for run in runs}
    for run in new_runs:
        if not overwrite and run.key in stored_keys:
            raise UserError(
                f"{label!r} already has shots {run.shots}, seed {run.seed}; pass --overwrite to replace it."
            )
    truth = results.read_truth(split)
    numbered_truth = _add_exported_ids(truth, results)
    notes = []
    scored = []
    with results.begin_transaction() as staged:
        archive_runs(staged, new_runs)
        for run, path in zip(new_runs, paths.values(), strict=True):
            file_notes: list[str] = []
            parsed_detections = resolve_detections(path, numbered_truth, file_notes)
            notes += [f"{path}: {note}" if len(paths) > 1 else note for note in file_notes]
            staged.write_detections(run, parsed_detections)
            scored.append((run, score_run(truth, parsed_detections, info.protocol, info.splits[split])))
        staged.add_runs(scored)
        write_paired_differences(staged)
    frames = [scores.groups.assign(shots=run.shots, seed=run.seed) for run, scores in scored]
    table = pd.concat(frames, ignore_index=True)
    table.attrs = {"notes": notes, "paths": paths}
    return table


def _select_values(option_name: str, requested: Any, allowed_values: Sequence[Any]) -> list[Any]:
    """`requested` as a list, or `allowed_values` if it is None."""
    if requested is None:
        return list(allowed_values)
    values = [requested] if isinstance(requested, Integral | str) else list(requested)
    if not values or len(set(values)) < len(values):
        raise UserError(f"--{option_name} needs one or more distinct values, not {values}.")
    for value in values:
        if value not in allowed_values:
            choices = ", ".join(map(str, allowed_values))
            raise UserError(f"The study has no shot list for {option_name} {value}, only for {choices}.")
    return values


def _assign_paths(
    detections: str | Path | Sequence[str | Path], shot_counts: Sequence[Shots], seeds: Sequence[int]
) -> dict[tuple[Shots, int], str]:
    """The path of each shot count and seed. Only zero-shot runs may share one: they read no shot list."""
    keys = list(product(shot_counts, seeds))
    templates = [str(detections)] if isinstance(detections, str | PathLike) else list(map(str, detections))
    if len(templates) == 1:
        templates *= len(keys)
    elif len(shot_counts) > 1 or len(templates) != len(seeds):
        raise UserError(
            f"{len(templates)} paths need one value of --shots and {len(templates)} of --seed, in "
            "the same order. Or give one path with {shots} and {seed} in it."
        )
    paths = {
        (shots, seed): template.replace("{shots}", str(shots)).replace("{seed}", str(seed))
        for (shots, seed), template in zip(keys, templates, strict=True)
    }
    first_keys: dict[Path, tuple[Shots, int]] = {}
    for key, path in paths.items():
        first_key = first_keys.setdefault(Path(path).resolve(), key)
        if first_key != key and (key[0], first_key[0]) != (0, 0):
            option_name = "seed" if key[0] == first_key[0] else "shots"
            raise UserError(
                f"{path} cannot hold several runs; give --{option_name} one value, "
                f"or put {{{option_name}}} in the path."
            )
    if missing_paths := [path for path in dict.fromkeys(paths.values()) if not Path(path).exists()]:
        raise DataError(f"There are no detections at {format_truncated_list(missing_paths)}.")
    return paths


class Category(msgspec.Struct):
    id: int | str
    name: str


class _ShotList(msgspec.Struct):
    categories: list[Category] = []


def _add_exported_ids(truth: ImageSet, results: Results) -> ImageSet:
    """`truth` with the category ids of the exported shot lists, if the dataset has none."""
    if truth.category_ids:
        return truth
    paths = results.directory.glob("shots/**/*.json")
    numberings = {
        tuple((entry.name, entry.id) for entry in read_json(path, _ShotList).categories) for path in paths
    }
    candidates = [dict(ids) for ids in numberings if dict(ids).keys() >= set(truth.classes)]
    if len(candidates) > 1:  # Each split numbers the same classes in the order of its truth.
        candidates = [ids for ids in candidates if tuple(ids) == truth.classes]
    return replace(truth, category_ids=candidates[0]) if len(candidates) == 1 else truth
