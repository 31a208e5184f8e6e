"""Outdated rows, and the `archive` directory that keeps them after they are replaced.

Rows are copied to a new entry, `archive/NNNN`, when they become outdated or just before a current row is
overwritten. An entry is a results directory. Its rows were all current at the same time, so its name also
identifies their configuration. Every function here takes the `Results` of an open transaction.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from fsodbench.analysis.storage.csv_tables import round_as_stored
from fsodbench.analysis.storage.flags import OUTDATED_COLUMNS, get_archive_names, set_archive_names
from fsodbench.analysis.storage.results import ENTRY_PATTERN, PER_RUN_TABLES, Results, Run
from fsodbench.data.files import write_file

RowKey = tuple[Any, ...]
Masks = Mapping[str, Sequence[bool]]  # By table name, one value for each row.


def set_current_runs(results: Results, current_runs: Collection[Run], files: Collection[Path] = ()) -> bool:
    """Archive and mark the rows of every run but `current_runs`, and unmark the rows of those.

    `files` are archived too. Returns whether any row changed.
    """
    outdated_runs = results.list_outdated_runs()
    tables = {name: results.read_table(name) for name in PER_RUN_TABLES}
    _recreate_deleted_entries(results, tables)
    unmarked_keys = {key for run in current_runs if run not in outdated_runs for key in _get_run_keys(run)}
    masks = {
        name: [
            not entry and key is not None and key not in unmarked_keys
            for key, entry in zip(_get_row_keys(table), get_archive_names(table), strict=True)
        ]
        for name, table in tables.items()
    }
    new_entry = archive_rows(results, masks, files)
    restored = {(key, outdated_runs.get(run)) for run in current_runs for key in _get_run_keys(run)}
    has_changed = False
    for name, table in tables.items():
        entries = get_archive_names(table)
        new_entries = [
            new_entry if is_outdated else "" if (key, entry) in restored else entry
            for key, entry, is_outdated in zip(_get_row_keys(table), entries, masks[name], strict=True)
        ]
        if new_entries != entries:
            results.write_table(name, set_archive_names(table, new_entries))
            has_changed = True
    return has_changed


def archive_runs(results: Results, runs: Iterable[Run]) -> None:
    """Archive the stored runs that `runs` are about to replace."""
    replaced_keys = {run.key for run in runs}
    set_current_runs(results, {run for run in results.list_current_runs() if run.key not in replaced_keys})


def archive_changed_rows(results: Results, name: str, new_rows: pd.DataFrame, by: Sequence[str]) -> None:
    """Archive each current group of rows, by the columns `by`, that `new_rows` replace with other values."""
    table = results.read_table(name)
    groups, new_groups = (serialise_rows(rows.reindex(columns=list(by))) for rows in (table, new_rows))
    replaced_groups, new_values = set(new_groups), set(serialise_rows(new_rows))
    is_replaced = [
        group in replaced_groups and not entry
        for group, entry in zip(groups, get_archive_names(table), strict=True)
    ]
    old_groups = [group for group, flag in zip(groups, is_replaced, strict=True) if flag]
    old_values = serialise_rows(table.loc[is_replaced])
    changed = {
        group for group, values in zip(old_groups, old_values, strict=True) if values not in new_values
    }
    archive_rows(
        results, {name: [flag and group in changed for group, flag in zip(groups, is_replaced, strict=True)]}
    )


def archive_rows(results: Results, masks: Masks, files: Collection[Path] = ()) -> str:
    """Copy rows and `files` to this transaction's entry. Returns its name, or "" if nothing is selected."""
    if not (files or any(map(any, masks.values()))):
        return ""
    entry = _choose_entry_name(results)
    runs = _copy_rows(results, entry, masks)
    inputs = {
        path for run in runs for path in (results.get_truth_path(run.split), results.get_shots_path(run))
    }
    _copy_files(results, entry, {*inputs, *files})
    return entry


def serialise_rows(table: pd.DataFrame) -> list[frozenset[tuple[Any, Any]]]:
    """Each row's non-empty cells, in a form that is equal before and after a round trip through a CSV."""
    return [
        frozenset(
            (column, round_as_stored(float(cell)) if isinstance(cell, Real) else cell)
            for column, cell in row.items()
            if pd.notna(cell) and cell != "" and column not in OUTDATED_COLUMNS
        )
        for row in table.to_dict("records")
    ]


def _get_run_keys(run: Run) -> list[RowKey]:
    """The keys of a run's rows, and of its base training's rows in `curves.csv`."""
    return [run.key, (run.method, run.split, "base", run.base_seed)]


def _get_row_keys(table: pd.DataFrame) -> list[RowKey | None]:
    """Each row's key, or None for a row without a seed, which belongs to no run."""
    columns = table.reindex(columns=["method", "split", "shots", "seed", "stage"])
    return [
        None if pd.isna(seed) else (method, split, "base" if stage == "base" else shots, seed)
        for method, split, shots, seed, stage in columns.itertuples(index=False, name=None)
    ]


def _choose_entry_name(results: Results) -> str:
    """The next unused number. A transaction gets the same one at each call."""
    committed = Results(results.directory)
    names = {f"archive/{path.name}" for path in results.directory.glob("archive/*")}
    names |= {entry for name in PER_RUN_TABLES for entry in get_archive_names(committed.read_table(name))}
    numbers = [int(match[1]) for name in names if (match := re.fullmatch(ENTRY_PATTERN, name))]
    return f"archive/{max(numbers, default=0) + 1:04}"


def _recreate_deleted_entries(results: Results, tables: Mapping[str, pd.DataFrame]) -> None:
    """Copy outdated rows again if their entry was deleted. Their truth and shot lists are unknown by then."""
    entries = {name: get_archive_names(table) for name, table in tables.items()}
    for entry in {entry for column in entries.values() for entry in column}:
        if re.fullmatch(ENTRY_PATTERN, entry) and not results.get_read_path(entry).exists():
            _copy_rows(
                results,
                entry,
                {name: [row_entry == entry for row_entry in column] for name, column in entries.items()},
            )


def _copy_rows(results: Results, entry: str, masks: Masks) -> list[Run]:
    """Copy rows with their detections, paired differences and heatmaps. Returns the runs that were copied."""
    target = Results(results.get_write_path(entry))
    target.write_info(Results(results.directory).info)
    selected = {name: results.read_table(name).loc[list(mask)] for name, mask in masks.items() if any(mask)}
    copied_keys = set(_get_row_keys(selected.get("scores", pd.DataFrame())))
    runs = [run for run in results.list_runs() if run.key in copied_keys]
    files = {results.get_detections_path(run) for run in runs}
    if runs and len(paired := results.read_table("paired")):
        cells = {run.key[:3] for run in runs}
        rows = paired[["method", "baseline", "split", "shots"]].itertuples(index=False, name=None)
        selected["paired"] = paired.loc[[(row[0], *row[2:]) in cells or row[1:] in cells for row in rows]]
    if (maps := selected.get("heatmaps/maps")) is not None:
        boxes = results.read_table("heatmaps/boxes")
        file_names = {"maps.npz", *maps["picture"]}
        if len(boxes):
            # True boxes have no method.
            is_selected = boxes["method"].isna() | boxes["method"].isin(maps["method"])
            selected["heatmaps/boxes"] = boxes = boxes.loc[is_selected & boxes["split"].isin(maps["split"])]
            file_names |= set(boxes["picture"])
        files |= {results.directory / "heatmaps" / Path(name).name for name in file_names}
    for name, table in selected.items():
        frames = [target.read_table(name), table.drop(columns=OUTDATED_COLUMNS, errors="ignore")]
        if frames := [frame for frame in frames if len(frame)]:
            target.write_table(name, pd.concat(frames, ignore_index=True))
    _copy_files(results, entry, files)
    return runs


def _copy_files(results: Results, entry: str, paths: Iterable[Path]) -> None:
    """Copy those of `paths` that exist, as they were before the transaction."""
    for path in filter(Path.is_file, paths):
        write_file(results.get_write_path(entry) / path.relative_to(results.directory), path.read_bytes())
