"""Paired differences between two methods or two detection files, with intervals and verdicts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, product
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from fsodbench.analysis.metrics.matching import Convention, match_detections
from fsodbench.analysis.metrics.precision import Groups
from fsodbench.analysis.metrics.sizes import MIN_OBJECTS
from fsodbench.analysis.metrics.standard_metrics import (
    COMBINED_GROUPS,
    PAIRED_METRICS,
    check_metric,
    count_group_objects,
    has_combined_groups,
)
from fsodbench.analysis.scoring import (
    DetectionSource,
    ScoringOptions,
    Source,
    TruthSource,
    resolve_detections,
)
from fsodbench.analysis.stats.bootstrap import bootstrap_precision, compute_group_precision
from fsodbench.analysis.stats.hypotheses import VARIANCE_COLUMNS, decide_verdicts, parse_difference
from fsodbench.analysis.stats.intervals import ALPHA, Difference
from fsodbench.analysis.stats.scopes import format_scope
from fsodbench.analysis.storage.csv_tables import get_shots_sort_key, round_as_stored
from fsodbench.analysis.storage.results import Results, Run, Shots, find_results
from fsodbench.errors import UserError
from fsodbench.types import Floats, ImageSet, Ints

COLUMNS = [
    *("method", "baseline", "split", "shots", "group", "size", "metric", "difference", "low", "high"),
    *("seeds", "base_seeds", "seeds_won", "p_holm", "verdict", "seeds_needed", "scope", "objects"),
    *("units", *VARIANCE_COLUMNS),
]
_EQUIVALENCE_COLUMNS = ["margin", "p_equivalence"]
_KEY_COLUMNS = COLUMNS[:7]
Row = dict[str, Any]


@dataclass(eq=False)
class _StudyCache:
    """A results directory, with each run's bootstrap computed at most once."""

    results: Results
    metrics: Sequence[str] = PAIRED_METRICS
    combined: bool = False  # Whether to compare `COMBINED_GROUPS` instead of base and novel.
    _resamples: dict[Run, Floats] = field(default_factory=dict)
    _truths: dict[str, ImageSet] = field(default_factory=dict)

    @cached_property
    def cells(self) -> dict[str, dict[tuple[str, Shots], dict[int, Run]]]:
        """Current runs by method, then by split and shots, then by seed."""
        cells: dict[str, dict[tuple[str, Shots], dict[int, Run]]] = {}
        for run in self.results.list_current_runs():
            cells.setdefault(run.method, {}).setdefault((run.split, run.shots), {})[run.seed] = run
        return cells

    @cached_property
    def scores(self) -> dict[tuple[Any, ...], tuple[float, int]]:
        """Value and object count by method, split, shots, seed, group, size and metric."""
        columns = ["method", "split", "shots", "seed", "group", "size", "metric", "value", "objects"]
        return {
            row[:-2]: row[-2:] for row in self.results.read_table("scores")[columns].itertuples(False, None)
        }

    def get_scores(self, runs: Sequence[Run], *cell: str) -> Floats:
        """[seeds, 2] value and object count."""
        try:
            return np.array([self.scores[(*run.key, *cell)] for run in runs])
        except KeyError as error:
            raise UserError(
                f"{self.results.directory / 'scores.csv'} lacks the row {error}. If an earlier version "
                "scored that run, repeat `fsodbench run`, or `fsodbench import --overwrite`."
            ) from None

    def get_resamples(self, runs: Sequence[Run]) -> Floats:
        """[seeds, groups, sizes, metrics, resamples]"""
        for run in set(runs) - self._resamples.keys():
            info = self.results.info
            if run.split not in self._truths:
                self._truths[run.split] = self.results.read_truth(run.split)
            matches = match_detections(
                self._truths[run.split],
                self.results.read_detections(run),
                Convention.from_protocol(info.protocol),
            )
            groups = dict(sorted(info.splits[run.split].items()))
            self._resamples[run] = bootstrap_precision(matches, groups, self.metrics, self.combined)
        return np.stack([self._resamples[run] for run in runs])


def write_paired_differences(results: Results, archives: Sequence[Results] = ()) -> None:
    """Write `paired.csv`: each method against each other one, in both directions, on current runs.

    Cells whose scores have not changed keep their stored variances, so only new runs are bootstrapped
    and rows whose detections were deleted keep their intervals. Variances are also taken from `archives`.
    """
    with results.get_lock():
        study = _StudyCache(results)
        stored_rows = {
            key: row for source in (results, *archives) for key, row in _read_stored_rows(source).items()
        }
        rows = []
        for first, second in combinations(study.cells, 2):
            rows += _add_verdicts(list(_compute_paired_rows(study, first, study, second, stored_rows)))
            rows += _add_verdicts(list(_compute_paired_rows(study, second, study, first, stored_rows)))
        rows.sort(key=lambda row: (row["method"], row["baseline"]))
        results.write_table("paired", _to_frame(rows))


def compare(
    study: Source,
    method: str,
    baseline: str,
    *,
    metric: str = "ap50",
    against: Source | None = None,
    combined: bool = False,
    margin: float | None = None,
) -> pd.DataFrame:
    """`method` minus `baseline` on the current seeds that both have, by split, shots, group and size.

    `against` takes the baseline from another study, which must have the same protocol. `combined` compares
    the mean over all classes and the harmonic mean of base and novel, instead of those two groups.
    With `margin`, a fraction, a difference that is significantly within it gets the verdict "equivalent".
    """
    check_metric(metric)
    _validate_margin(margin)
    metrics = PAIRED_METRICS if metric in PAIRED_METRICS else (metric,)
    method_study = _StudyCache(find_results(study), metrics, combined)
    baseline_study = (
        method_study if against is None else _StudyCache(find_results(against), metrics, combined)
    )
    info, baseline_info = method_study.results.info, baseline_study.results.info
    info.protocol.check_compatibility(
        baseline_info.protocol, f"{method_study.results.directory} and {baseline_study.results.directory}"
    )
    for split in info.splits.keys() & baseline_info.splits.keys():
        if info.splits[split] != baseline_info.splits[split]:
            raise UserError(f"The two studies are not ranked together: their `splits` differ in {split!r}.")
    for cache, name in ((method_study, method), (baseline_study, baseline)):
        cache.results.require_current_method(name)
    rows = list(
        _compute_paired_rows(
            method_study,
            method,
            baseline_study,
            baseline,
            _read_stored_rows(method_study.results) if method_study is baseline_study else {},
        )
    )
    if not rows:
        raise UserError(
            f"{method!r} and {baseline!r} share no split, shot count and seed, so nothing is paired."
        )
    if (pretraining := info.get_pretraining(method)) != (
        baseline_pretraining := baseline_info.get_pretraining(baseline)
    ):
        if method_study is not baseline_study:
            raise UserError(
                f"{method!r} and {baseline!r} are not ranked together: "
                f"`pretraining` is {pretraining!r} against {baseline_pretraining!r}."
            )
        for row in rows:
            row["scope"] += ", with unlike pre-training"
    return _to_frame(_add_verdicts([row for row in rows if row["metric"] == metric], margin), margin)


def compare_files(
    truth: TruthSource,
    detections: DetectionSource,
    baseline: DetectionSource,
    *,
    metric: str = "ap50",
    combined: bool = False,
    margin: float | None = None,
    **scoring: Any,
) -> pd.DataFrame:
    """`detections` minus `baseline`, with an interval over test images. `scoring` is as for `score`.

    The table's `attrs["notes"]` lists what the readers reported. Notes on detections start with their path.
    """
    check_metric(metric)
    _validate_margin(margin)
    truth, convention, groups, notes = ScoringOptions(**scoring).prepare_truth(truth)
    group_names = _list_groups(groups, combined)
    names: Row = {}
    pair = []
    for column, source in (("method", detections), ("baseline", baseline)):
        names[column] = str(source) if isinstance(source, str | PathLike) else column
        file_notes: list[str] = []
        pair.append(match_detections(truth, resolve_detections(source, truth, file_notes), convention))
        notes += [f"{names[column]}: {note}" for note in file_notes]
    unit_weights = np.ones((len(truth.images), 1))
    values = np.subtract(
        *(compute_group_precision(matches, groups, unit_weights, [metric], combined) for matches in pair)
    )
    resamples = np.subtract(*(bootstrap_precision(matches, groups, [metric], combined) for matches in pair))
    rows = []
    object_counts = count_group_objects(pair[0], groups)
    for group_index, group in enumerate(group_names):
        for size_index, size in enumerate(convention.sizes):
            index = group_index, size_index, 0
            difference = Difference.from_images(values[index].item(), resamples[index], len(truth.images))
            cell = {
                "group": group,
                "size": size,
                "metric": metric,
                "objects": object_counts[group][size_index],
            }
            rows.append(names | cell | _to_columns(difference) | {"scope": "for these two detection files"})
    table = _to_frame(_add_verdicts(rows, margin), margin)
    table.attrs["notes"] = notes
    return table


def _validate_margin(margin: float | None) -> None:
    if margin is not None and not 0 < margin < 1:
        raise UserError(
            f"The margin must be above 0 and below 100 points, not {100 * margin:g} points. "
            "--margin takes points, and Python's `margin` a fraction."
        )


def _list_groups(groups: Groups, combined: bool) -> Sequence[str]:
    if combined and not has_combined_groups(groups):
        raise UserError("--combined needs both base and novel classes; for detection files, set --novel.")
    return COMBINED_GROUPS if combined else list(groups)


def _read_stored_rows(results: Results) -> dict[tuple[Any, ...], Row]:
    table = results.read_table("paired")
    rows: list[Any] = table.to_dict("records") if set(COLUMNS) <= set(table.columns) else []
    return {tuple(row[key] for key in _KEY_COLUMNS): row for row in rows}


def _compute_paired_rows(
    method_study: _StudyCache,
    method: str,
    baseline_study: _StudyCache,
    baseline: str,
    stored_rows: dict[tuple[Any, ...], Row],
) -> Iterator[Row]:
    info = method_study.results.info
    common_cells = method_study.cells[method].keys() & baseline_study.cells[baseline].keys()
    for split, shots in sorted(common_cells, key=lambda cell: (cell[0], get_shots_sort_key(cell[1]))):
        by_seed = method_study.cells[method][split, shots], baseline_study.cells[baseline][split, shots]
        seeds = sorted(by_seed[0].keys() & by_seed[1].keys())
        if not seeds or split not in info.splits:
            continue
        method_runs, baseline_runs = ([runs[seed] for seed in seeds] for runs in by_seed)
        base_seeds = min(len({run.base_seed for run in runs}) for runs in (method_runs, baseline_runs))
        unit = _assign_units(method_runs, baseline_runs)
        seeds_only, with_images = (
            {"scope": format_scope(fixed_models=base_seeds == 1, fixed_images=is_fixed)}
            for is_fixed in (True, False)
        )
        groups = sorted(_list_groups(info.splits[split], method_study.combined))
        axes = groups, ("all", *info.protocol.size_names), method_study.metrics
        rows, gains = [], []
        for cell in product(*axes):
            scores = method_study.get_scores(method_runs, *cell)
            gains.append(gain := scores[:, 0] - baseline_study.get_scores(baseline_runs, *cell)[:, 0])
            rows.append(
                dict(zip(_KEY_COLUMNS, (method, baseline, split, shots, *cell), strict=True))
                | {"seeds": len(seeds), "base_seeds": base_seeds, "seeds_won": int((gain > 0).sum())}
                | {"objects": int(scores[0, 1]), **seeds_only}
                | _to_columns(Difference.from_seeds(gain, np.empty((len(seeds), 0)), unit))
            )

        old_rows = [stored_rows.get(tuple(row[key] for key in _KEY_COLUMNS)) for row in rows]
        if all(
            old_row and _is_unchanged(old_row, row | with_images)
            for old_row, row in zip(old_rows, rows, strict=True)
        ):
            for row, old_row in zip(rows, filter(None, old_rows), strict=True):
                row |= with_images | {column: old_row[column] for column in VARIANCE_COLUMNS}
        elif all(map(method_study.results.has_detections, method_runs)) and all(
            map(baseline_study.results.has_detections, baseline_runs)
        ):
            resamples = np.empty((1, len(rows), 0))  # One seed gives no interval.
            if len(seeds) > 1:
                resamples = (
                    method_study.get_resamples(method_runs) - baseline_study.get_resamples(baseline_runs)
                ).reshape(len(seeds), len(rows), -1)
            for row_index, row in enumerate(rows):
                row |= with_images | _to_columns(
                    Difference.from_seeds(gains[row_index], resamples[:, row_index], unit)
                )
        yield from rows


def _assign_units(*run_lists: Sequence[Run]) -> Ints:
    """Each seed's unit. Seeds form one unit if they share a base training of a method that has several."""
    is_linked = np.eye(len(run_lists[0]), dtype=np.bool_)
    for runs in run_lists:
        base_seeds = np.array([run.base_seed for run in runs])
        if len(set(base_seeds)) > 1:
            is_linked |= base_seeds[:, None] == base_seeds
    return np.asarray(connected_components(is_linked)[1], np.int64)


def _is_unchanged(old: Row, new: Row) -> bool:
    columns = ["difference", "unit_variance", "seeds", "seeds_won", "units", "objects"]
    return old["scope"] == new["scope"] and np.array_equal(
        [old[key] for key in columns], [new[key] for key in columns], equal_nan=True
    )


def _to_columns(difference: Difference) -> Row:
    variances = {column: round_as_stored(getattr(difference, column)) for column in VARIANCE_COLUMNS}
    return {"difference": round_as_stored(difference.mean), "units": difference.units, **variances}


def _add_verdicts(rows: list[Row], margin: float | None = None) -> list[Row]:
    """Add intervals and verdicts to one pair's rows. Holm's family is the rows of one metric."""
    for metric in {row["metric"] for row in rows}:
        metric_rows = [row for row in rows if row["metric"] == metric]
        decisions = decide_verdicts(
            [parse_difference(row) if row["objects"] >= MIN_OBJECTS else None for row in metric_rows], margin
        )
        test_count = sum(not math.isnan(decision.p_value) for decision in decisions)
        for row, decision in zip(metric_rows, decisions, strict=True):
            difference = parse_difference(row)
            half_width = difference.compute_margin()
            row.update(low=difference.mean - half_width, high=difference.mean + half_width)
            row.update(p_holm=decision.p_value, verdict=decision.verdict)
            row.update(margin=margin, p_equivalence=decision.equivalence_p_value)
            if decision.verdict == "unresolved" and not math.isnan(decision.p_value) and "seeds" in row:
                units = difference.estimate_required_units(ALPHA / test_count)
                row["seeds_needed"] = units and math.ceil(units * row["seeds"] / difference.units)
    return rows


def _to_frame(rows: list[Row], margin: float | None = None) -> pd.DataFrame:
    columns = COLUMNS + _EQUIVALENCE_COLUMNS * (margin is not None)
    return pd.DataFrame(rows, columns=columns).astype({"seeds_needed": "float64"})
