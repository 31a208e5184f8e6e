"""Copying the outputs of finished jobs from the store to a study's results directory."""

import json
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from filelock import BaseFileLock

from fsodbench.analysis.compare import write_paired_differences
from fsodbench.analysis.metrics.scores import RunScores
from fsodbench.analysis.storage.archive import (
    archive_changed_rows,
    archive_runs,
    serialise_rows,
    set_current_runs,
)
from fsodbench.analysis.storage.csv_tables import get_shots_sort_key
from fsodbench.analysis.storage.flags import select_current
from fsodbench.analysis.storage.parquet import load_truth, save_truth
from fsodbench.analysis.storage.results import Results, Run, StudyInfo, VariantInfo
from fsodbench.bench.config.study import is_altered
from fsodbench.bench.engine.runtime import LIBRARIES
from fsodbench.bench.jobs import tasks
from fsodbench.bench.jobs.job import Job
from fsodbench.bench.planning.plan import Plan
from fsodbench.bench.planning.variants import find_repeats
from fsodbench.bench.results.examples import read_attention_tables, update_examples
from fsodbench.bench.results.result_index import (
    RUN_COLUMNS,
    ResultIndex,
    Row,
    compute_run_digests,
    index_results,
    read_key_rows,
)
from fsodbench.bench.results.shot_exports import (
    describe_shot_counts,
    export_shot_lists,
    has_fixed_shots,
    list_current_imports,
)
from fsodbench.data.files import write_file
from fsodbench.errors import DataError
from fsodbench.store import Store, make_key

_CURVE_POINTS = 40
_CURVE_COLUMNS = ["method", "split", "stage", "shots", "seed"]
_MAX_WRITE_FRACTION = 0.05  # Of the wall time. Each update rewrites entire tables.
_SOFTWARE_KEYS = ("fsodbench", "commit", "python", *LIBRARIES)


def lock_results(results: Results, store: Store) -> BaseFileLock:
    """The lock that serialises updates of one results directory."""
    return store.get_lock(make_key("results", str(results.directory.resolve())))


class ResultWriter:
    """Updates a results directory. Each update is one transaction, so a kill loses no row."""

    def __init__(self, plan: Plan, store: Store, results: Results, index: ResultIndex) -> None:
        self._plan = plan
        self._store = store
        self._results = results
        self._index = index
        self._unwritten_runs = {
            run: run_jobs for run, run_jobs in plan.runs.items() if run not in index.absent_from_store
        }
        required_keys = {job.key for job in index.jobs}
        profiling_jobs = [
            (run, job)
            for run in plan.profiled_runs
            for job in (plan.runs[run].attention, plan.runs[run].cost)
        ]
        self._unwritten_profiling_jobs = [
            (run, job) for run, job in profiling_jobs if job.key in required_keys
        ]
        self._next_update_time = 0.0
        self._is_paired = False
        self._last_stamp: list[tuple[int, int]] = []

    def initialise_directory(self) -> None:
        """Mark the rows that are outdated, then write `study.json`. The caller holds `lock_results`."""
        plan = self._plan
        results = self._results
        if results.get_read_path("study.json").exists() and results.info.format_version == 1:
            _remove_absolute_paths(results)
        with results.begin_transaction() as staged:
            outdated_runs = results.list_outdated_runs()
            current_runs = self._index.current
            entries = sorted({entry for run, entry in outdated_runs.items() if run in current_runs})
            restored_from = [archive for entry in entries if (archive := results.open_archive(entry))]
            changed_lists = export_shot_lists(plan, staged)
            has_changed = set_current_runs(staged, current_runs | list_current_imports(staged), changed_lists)
            # The environment is that of the first current run.
            sources = [results] if current_runs - outdated_runs.keys() else restored_from
            self._write_study_info(staged, sources[0].info.environment if sources else {})
            for name, split in plan.data.splits.items():
                staged.write_truth(name, split.test)
            if has_changed:
                write_paired_differences(staged, restored_from)
        self._last_stamp = self._read_stamp()

    def _read_stamp(self) -> list[tuple[int, int]]:
        """A value that changes whenever a run begins or writes scores in the results directory."""
        paths = [self._results.get_read_path(name) for name in ("study.json", "keys.csv")]
        return [
            (status.st_ino, status.st_mtime_ns) for status in (path.stat() for path in paths if path.exists())
        ]

    def _synchronise_index(self) -> None:
        """Reinitialise if another run, whose settings can differ, has written to the results directory."""
        if self._read_stamp() == self._last_stamp:
            return
        self._index = index_results(self._plan, self._results, self._store)
        self.initialise_directory()
        for run, run_jobs in self._plan.runs.items():
            if run not in self._index.current and self._store.is_done(
                run_jobs.score.key, verify_checksums=True
            ):
                self._unwritten_runs[run] = run_jobs

    def write_finished_runs(self, unfinished_keys: Collection[str], *, is_final: bool = False) -> None:
        """Write the runs whose jobs are not in `unfinished_keys`."""
        start_time = time.monotonic()
        if start_time < self._next_update_time and not is_final:
            return
        if not (is_final or any(self._list_finished_jobs(unfinished_keys))):
            return
        with lock_results(self._results, self._store):
            self._synchronise_index()
            runs, profiling_jobs = self._list_finished_jobs(unfinished_keys)
            unscored = self._unwritten_runs.keys() - set(runs)
            self._is_paired &= not runs
            with self._results.begin_transaction() as staged:
                if runs:
                    self._write_runs(staged, runs)
                self._write_costs(staged, [run for run, job in profiling_jobs if job.kind == "cost"])
                self._write_attention(staged, [run for run, job in profiling_jobs if job.kind == "attention"])
            self._last_stamp = self._read_stamp()
            # Paired intervals need a bootstrap, so they are deferred until a cell's runs have all finished.
            incomplete_cells = {(run.split, run.shots) for run in unscored}
            if not self._is_paired and (
                is_final or any((run.split, run.shots) not in incomplete_cells for run in runs)
            ):
                write_paired_differences(self._results)
                self._is_paired = True
        self._unwritten_runs = {
            run: run_jobs for run, run_jobs in self._unwritten_runs.items() if run in unscored
        }
        self._unwritten_profiling_jobs = [
            pair for pair in self._unwritten_profiling_jobs if pair not in profiling_jobs
        ]
        self._next_update_time = start_time + (time.monotonic() - start_time) / _MAX_WRITE_FRACTION

    def _list_finished_jobs(
        self, unfinished_keys: Collection[str]
    ) -> tuple[list[Run], list[tuple[Run, Job]]]:
        """The unwritten runs, and the unwritten cost and attention jobs, that have finished."""
        runs = [
            run
            for run, run_jobs in self._unwritten_runs.items()
            if not any(job.key in unfinished_keys for job in run_jobs.scored)
        ]
        unscored = self._unwritten_runs.keys() - set(runs)
        return runs, [
            (run, job)
            for run, job in self._unwritten_profiling_jobs
            if job.key not in unfinished_keys and run not in unscored
        ]

    def _write_study_info(self, results: Results, environment: dict[str, Any]) -> None:
        plan = self._plan
        study = self._plan.study
        runs = [*plan.runs, *self._index.current]
        cells = [*plan.cells, *(run.key[1:] for run in runs)]
        pretraining = {label: " and ".join(variant.pretraining) for label, variant in plan.variants.items()}
        variants = {
            variant.label: VariantInfo(variant.method, variant.flatten_settings())
            for variant in study.list_variants()
            if variant.label in plan.variants and (variant.settings or variant.label != variant.method)
        }
        # A method that was removed from the study keeps its rows, and therefore its metadata.
        unplanned_labels = sorted({run.method for run in runs} - plan.variants.keys())
        for label in sorted({run.method for run in results.list_runs()} - plan.variants.keys()):
            pretraining[label] = results.info.get_pretraining(label)
            if label in results.info.variants:
                variants[label] = results.info.variants[label]
        labels = [*plan.variants, *unplanned_labels]
        if unplanned_labels:  # The stored order is replaced only by a plan that includes every method.
            labels = [label for label in dict.fromkeys([*results.info.methods, *labels]) if label in labels]
        results.write_info(
            StudyInfo(
                name=plan.name,
                title=study.title,
                notes=(*study.notes, *plan.data.notes, *describe_shot_counts(plan)),
                demonstration=study.demonstration,
                dataset=study.dataset.name,
                splits={
                    name: {"base": data.split.base, "novel": data.split.novel}
                    for name, data in plan.data.splits.items()
                },
                shots=tuple(
                    sorted({*study.shots, *(shots for _, shots, _ in cells)}, key=get_shots_sort_key)
                ),
                seeds=tuple(sorted({*study.seeds, *(seed for _, _, seed in cells)})),
                methods=tuple(labels),
                protocol=plan.protocol,
                environment=environment,
                paper_table=study.paper_table,
                altered=is_altered(study),
                train_count=len(plan.data.train.images),
                pretraining={
                    label: text for label, text in pretraining.items() if text != plan.protocol.pretraining
                },
                variants=variants,
                repeats=find_repeats(plan.variants.values()),
                has_fixed_shots=has_fixed_shots(plan),
                suite=plan.suite,
            )
        )

    def _list_overwritten_runs(self, results: Results, scored: dict[Run, RunScores]) -> list[Run]:
        """The runs in `scored` whose current rows have another key, other scores or other detections.

        A run at another precision, or one with the same key that another machine computed, causes this.
        """
        keys = read_key_rows(results)
        stored_scores = select_current(results.read_table("scores"))
        rows_by_run = dict(list(stored_scores.groupby(RUN_COLUMNS, sort=False))) if len(stored_scores) else {}

        def is_overwritten(run: Run) -> bool:
            run_jobs = self._plan.runs[run]
            scores = scored[run].groups
            path = results.get_detections_path(run)
            detections_path = self._store.get_job_directory(run_jobs.predict.key) / tasks.DETECTIONS
            return (
                keys.get(run.key, {}).get("key") != run_jobs.score.key
                or serialise_rows(rows_by_run[run.key].reindex(columns=scores.columns))
                != serialise_rows(scores)
                or (path.exists() and path.read_bytes() != detections_path.read_bytes())
            )

        return [run for run in scored if run.key in rows_by_run and is_overwritten(run)]

    def _write_runs(self, results: Results, runs: Sequence[Run]) -> None:
        store = self._store
        jobs_by_run = self._plan.runs
        digests = compute_run_digests(self._plan)
        scored = {run: tasks.read_scores(store.get_job_directory(jobs_by_run[run].score.key)) for run in runs}
        if overwritten := self._list_overwritten_runs(results, scored):
            archive_runs(results, overwritten)
        environments = {
            run: (store.read_job_record(jobs_by_run[run].last_training.key) or {}).get("environment", {})
            for run in runs
        }
        rows = [
            _get_run_columns(run)
            | {"key": jobs_by_run[run].score.key}
            | self._describe_provenance(environments[run])
            | digests
            for run in runs
        ]
        _replace_rows(results, "keys", [pd.DataFrame(rows)], RUN_COLUMNS)
        overlaps = []
        for run in runs:
            predict_directory = store.get_job_directory(jobs_by_run[run].predict.key)
            detections_path = results.get_write_path(results.get_detections_path(run))
            write_file(detections_path, (predict_directory / tasks.DETECTIONS).read_bytes())
            if (predict_directory / tasks.OVERLAP).exists():
                overlap = pd.read_parquet(predict_directory / tasks.OVERLAP).round(4)
                overlaps.append(pd.DataFrame(_get_run_columns(run) | dict(overlap.items())))
        _replace_rows(results, "query_overlap", overlaps, RUN_COLUMNS)
        results.add_runs(list(scored.items()))
        _replace_rows(results, "curves", [self._compute_loss_curves(runs)], _CURVE_COLUMNS)
        if not results.info.environment:
            results.write_info(replace(results.info, environment=environments[runs[0]]))
        if overwritten:
            write_paired_differences(results)

    def _describe_provenance(self, environment: dict[str, Any]) -> Row:
        software = ", ".join(
            f"{name} {environment[name]}" for name in _SOFTWARE_KEYS if environment.get(name)
        )
        machine = {name: environment.get(name) for name in ("device", "threads")}
        return {"precision": self._plan.runtime.precision, **machine, "software": software}

    def _compute_loss_curves(self, runs: Sequence[Run]) -> pd.DataFrame:
        """Each training's losses, averaged over intervals of steps."""
        trainings: dict[tuple[Any, ...], list[str]] = {}
        for run in runs:
            for labels in (("base", None, run.base_seed), ("finetune", run.shots, run.seed)):
                keys = [job.key for job in self._plan.runs[run].trainings if job.kind == labels[0]]
                trainings[run.method, run.split, *labels] = keys
        rows = []
        for curve, keys in trainings.items():
            losses = [
                loss
                for key in keys
                for loss in json.loads((self._store.get_job_directory(key) / tasks.LOSSES).read_bytes())
            ]
            chunks = [chunk for chunk in np.array_split(np.array(losses), _CURVE_POINTS) if len(chunk)]
            ends = np.cumsum([len(chunk) for chunk in chunks]).tolist()
            rows += [(*curve, end, round(chunk.mean(), 4)) for end, chunk in zip(ends, chunks, strict=True)]
        return pd.DataFrame(rows, columns=[*_CURVE_COLUMNS, "step", "loss"])

    def _write_costs(self, results: Results, runs: Sequence[Run]) -> None:
        frames = []
        for run in runs:
            measured = json.loads(
                (self._store.get_job_directory(self._plan.runs[run].cost.key) / tasks.COST).read_bytes()
            )
            rounded = {
                name: round(value, 3) if isinstance(value, float) else value
                for name, value in measured.items()
            }
            labels = {"method": run.method, "dataset": self._plan.study.dataset.name} | _get_run_columns(run)
            frames.append(pd.DataFrame([labels | rounded]))
        _replace_rows(results, "cost", frames, ["method", "split"])

    def _write_attention(self, results: Results, runs: Sequence[Run]) -> None:
        directories = {run: self._store.get_job_directory(self._plan.runs[run].attention.key) for run in runs}
        tables = [
            read_attention_tables(directory, _get_run_columns(run)) for run, directory in directories.items()
        ]
        for name in ("map_scores", "level_draw"):
            _replace_rows(
                results, name, [by_name[name] for by_name in tables if name in by_name], ["method", "split"]
            )
        if runs:
            update_examples(
                results, dict(zip(runs, zip(directories.values(), tables, strict=True), strict=True))
            )


def _replace_rows(
    results: Results, name: str, new_frames: Iterable[pd.DataFrame], key_columns: list[str]
) -> None:
    """Add rows to a table, replacing those with the same values of `by`."""
    if not (frames := [frame.astype({"shots": object}) for frame in new_frames if len(frame)]):
        return
    if len(old_rows := results.read_table(name)):
        if name != "keys":  # Under an unchanged key, only the digests beside it can differ.
            archive_changed_rows(results, name, pd.concat(frames), key_columns)
        replaced = {key for frame in frames for key in _list_sort_keys(frame, key_columns)}
        frames.append(
            old_rows.loc[[key not in replaced for key in _list_sort_keys(old_rows, key_columns)]].astype(
                {"shots": object}
            )
        )
    rows = pd.concat([frame for frame in frames if len(frame)], ignore_index=True)
    keys = _list_sort_keys(rows, [column for column in _CURVE_COLUMNS if column in rows])
    results.write_table(name, rows.iloc[sorted(range(len(rows)), key=keys.__getitem__)])


def _remove_absolute_paths(results: Results) -> None:
    """Rewrite the truth files of format version 1, which hold the images' absolute paths."""
    for path in results.directory.glob("truth/*.parquet"):
        with suppress(DataError):  # A corrupt file is replaced later, and a user's file is kept.
            save_truth(path, load_truth(path))


def _get_run_columns(run: Run) -> Row:
    return dict(zip(RUN_COLUMNS, run.key, strict=True))


def _list_sort_keys(frame: pd.DataFrame, columns: list[str]) -> list[tuple[Any, ...]]:
    def get_sort_key(name: str, cell: Any) -> Any:
        if name in ("shots", "seed"):
            return -1 if pd.isna(cell) else get_shots_sort_key(cell)
        return str(cell)

    return list(
        zip(*([get_sort_key(name, cell) for cell in frame[name].tolist()] for name in columns), strict=True)
    )
