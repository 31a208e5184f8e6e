"""The shot lists in a results directory, and whether an imported run still matches its list."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from fsodbench.analysis.importing import Category
from fsodbench.analysis.storage.results import Results, Run
from fsodbench.bench.config.study_data import SplitData
from fsodbench.bench.planning.plan import Plan
from fsodbench.data.files import format_truncated_list, read_json
from fsodbench.data.sampling.shots import write_shots
from fsodbench.errors import UserError
from fsodbench.types import Ints


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, ...]
    iscrowd: int = 0


class _ShotList(msgspec.Struct):
    annotations: list[_Annotation]
    categories: list[Category] = []


def export_shot_lists(plan: Plan, staged: Results) -> list[Path]:
    """Write the shot list of each selected cell and stored run. Returns the lists whose shots change."""
    runs = [
        run
        for run in (*staged.list_runs(), *(Run("", *cell, base_seed=0) for cell in plan.cells))
        if run.shots != "all" and run.split in plan.data.splits
    ]
    changed_paths = []
    for path, run in {staged.get_shots_path(run): run for run in runs}.items():
        staged_path = staged.get_write_path(path)
        # The data can have too few objects for a stored run's shot count. Its list is then kept.
        with suppress(UserError):
            split = plan.data.splits[run.split].select_shot_source(run.shots)
            rows = split.select_shot_rows(run.shots, run.seed)
            write_shots(split.exported_train, rows, staged_path, plan.protocol.other_objects)
        if staged_path.exists() and path.exists() and not _have_equal_shots(path, staged_path):
            changed_paths.append(path)
    return changed_paths


def has_fixed_shots(plan: Plan) -> bool:
    """Whether every seed of the study gets the same published shots, and so varies training only."""
    if all(split.by_shot_file for split in plan.data.splits.values()):
        return True
    seed_counts = [
        (len(samples), len({frozenset(rows.tolist()) for rows in samples}))
        for split, _, samples in _iterate_samples(plan)
        if split.shot_lists
    ]
    return bool(seed_counts) and all(total > 1 and distinct == 1 for total, distinct in seed_counts)


def describe_shot_counts(plan: Plan) -> list[str]:
    """A note for each shot count at which a class has another number of shots."""
    notes = []
    for split, shots, (rows, *_) in _iterate_samples(plan):
        counts = np.bincount(split.train.objects.label[rows], minlength=len(split.train.classes))
        if differences := [
            f"{name} has {count}"
            for name, count in zip(split.train.classes, counts, strict=True)
            if count != shots
        ]:
            notes.append(f"In the {shots}-shot setting, {format_truncated_list(differences)}.")
    return list(dict.fromkeys(notes))


def _iterate_samples(plan: Plan) -> Iterator[tuple[SplitData, int, list[Ints]]]:
    """For each split and shot count that need not be exact or vary by seed, the rows of each seed's shots."""
    seeds = sorted({*plan.study.seeds, *(seed for _, _, seed in plan.cells)})
    all_shots = {*plan.study.shots, *(shots for _, shots, _ in plan.cells)}
    for split in plan.data.splits.values():
        if not (split.by_shot_file or split.shot_lists or split.allow_fewer_shots):
            continue
        for shots in sorted(count for count in all_shots if count != "all" and count > 0):
            with suppress(UserError):  # The command may have deselected a count that the data lacks.
                source = split.select_shot_source(shots)
                yield source, shots, [source.select_shot_rows(shots, seed) for seed in seeds]


def list_current_imports(staged: Results) -> set[Run]:
    """The imported runs whose shot list holds the same shots as when they were imported."""
    outdated_runs = staged.list_outdated_runs()
    current_runs = set()
    for run in (run for run in staged.list_runs() if run.source == "imported"):
        source = staged.open_archive(outdated_runs[run]) if run in outdated_runs else staged
        latest_path = staged.get_read_path(staged.get_shots_path(run))
        if source and (original_path := source.get_shots_path(run)).exists() and latest_path.exists():
            is_current = _have_equal_shots(original_path, latest_path)
        else:
            is_current = run not in outdated_runs
        if is_current:
            current_runs.add(run)
    return current_runs


def _have_equal_shots(first_path: Path, second_path: Path) -> bool:
    """Ignore regions and category ids do not count, so lists of different versions can be equal."""

    def read_boxes(path: Path) -> set[tuple[object, ...]]:
        document = read_json(path, _ShotList)
        names = {category.id: category.name for category in document.categories}
        rows = (row for row in document.annotations if not row.iscrowd)
        return {(row.image_id, names.get(row.category_id, row.category_id), row.bbox) for row in rows}

    try:
        return first_path.read_bytes() == second_path.read_bytes() or (
            read_boxes(first_path) == read_boxes(second_path)
        )
    except UserError:
        return False
