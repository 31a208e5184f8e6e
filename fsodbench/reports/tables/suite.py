"""A suite's tables: each dataset's score, and each method's mean and mean rank over the datasets."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from fsodbench.analysis.storage.csv_tables import get_shots_sort_key
from fsodbench.analysis.summary import summarise
from fsodbench.reports.formatting import (
    FIXED_SHOTS_NOTE,
    INTERVAL_NOTE,
    METRIC_NAMES,
    NOT_RUN,
    Record,
    format_list,
    format_number,
    format_score,
)
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.table import Row, Table

_CELL_COLUMNS = ["method", "source", "shots"]
_RANK_NOTE = (
    "Datasets have equal weights. Rank 1 is the best mean on a dataset, and ties share their ranks. "
    "A method that lacks one of the scored datasets has no mean and is not ranked."
)


def build_suite_tables(studies: Sequence[StudyResults]) -> list[Table]:
    """Return a summary and a table by dataset for each suite that has scores among `studies`."""
    suites: dict[object, list[StudyResults]] = {}
    for study in studies:
        if (suite := study.info.suite) and len(study.summary):
            protocol = study.info.protocol
            suites.setdefault((study.directory.parent, suite.name, protocol.recipe, protocol.dev), []).append(
                study
            )
    return [
        replace(table, filters={"suite": get_suite_name(members[0])})
        for number, members in enumerate(suites.values(), 1)
        for table in _build_tables(members, "suite" + f"{number}" * (len(suites) > 1))
    ]


def get_suite_name(study: StudyResults) -> str:
    """Return an empty string if the study is in no suite."""
    return study.info.suite.name if study.info.suite else ""


def summarise_suite(scores: pd.DataFrame, suite_size: int) -> pd.DataFrame:
    """One row for each method and shot count, from `scores` with one `value` per dataset, method and seed.

    `mean` and `rank` cover the `scored_datasets` on which any method has that shot count, and are NaN for a
    method with fewer `datasets`. The interval is that of the seeds' means, if every dataset has equal seeds.
    """
    rows: list[Record] = []
    for shots, shot_scores in scores.groupby("shots", sort=False):
        means = shot_scores.pivot_table("value", ["method", "source"], "dataset", sort=False)
        ranks = means.dropna().round(10).rank(ascending=False).mean(axis=1)
        for key, method_scores in shot_scores.groupby(["method", "source"], sort=False):
            by_seed = method_scores.pivot_table("value", "seed", "dataset").reindex(columns=means.columns)
            seed_means = by_seed.mean(axis=1, skipna=False)
            interval = summarise(pd.DataFrame({"method": "", "value": seed_means, "objects": 0})).iloc[0]
            has_interval = seed_means.notna().all()
            rows.append(
                dict(zip(_CELL_COLUMNS, (*key, shots), strict=True))
                | {
                    "mean": by_seed.mean().mean(skipna=False),
                    "low": interval["low"] if has_interval else math.nan,
                    "high": interval["high"] if has_interval else math.nan,
                    "rank": ranks.get(key, math.nan),
                    "datasets": method_scores["dataset"].nunique(),
                    "scored_datasets": len(means.columns),
                    "suite_size": suite_size,
                    "partial": len(means.columns) < suite_size,
                }
            )
    return pd.DataFrame(sorted(rows, key=lambda row: get_shots_sort_key(row["shots"])))


def _build_tables(members: Sequence[StudyResults], name: str) -> list[Table]:
    # A suite that neither lists nor counts its datasets grows with its root directory.
    suite = max(filter(None, (study.info.suite for study in members)), key=lambda suite: suite.size)
    metric = "ap" if all(study.info.protocol.rule == "coco" for study in members) else "ap50"
    stored = pd.concat(
        select_rows(study.get_table("scores"), group="novel", size="all", metric=metric) for study in members
    ).dropna(subset="value")
    if stored.empty:
        return []
    scores = (  # A dataset with several class splits counts once.
        stored.groupby(["dataset", *_CELL_COLUMNS, "seed"], sort=False)
        .agg(value=("value", "mean"), objects=("objects", "min"))
        .reset_index()
    )
    summary = summarise_suite(scores, suite.size).assign(metric=metric)
    by_dataset = summarise(scores).assign(metric=metric)
    names = {method: style.name for study in members for method, style in study.styles.items()}
    title = f"{suite.title}: novel {METRIC_NAMES[metric]}"
    notes = _list_notes(members)
    summary_rows = [
        Row([str(row["shots"]), names[row["method"]], *_format_summary_cells(row)])
        for row in to_records(summary)
    ]
    methods = list(dict.fromkeys(zip(summary["method"], summary["source"], strict=True)))
    return [
        Table(
            name,
            "leaderboard",
            f"{title}, mean over {'a partial suite' if summary['partial'].any() else 'the suite'}",
            ["Shots", "Method", "Mean", "Mean rank", "Datasets"],
            summary_rows,
            summary,
            [*notes, _RANK_NOTE],
            text_column_count=2,
        ),
        Table(
            f"{name}_datasets",
            "leaderboard",
            f"{title} by dataset",
            ["Shots", "Dataset", *(names[method] for method, _ in methods)],
            _build_dataset_rows(by_dataset, methods),
            by_dataset,
            notes,
            text_column_count=2,
        ),
    ]


def _format_summary_cells(row: Record) -> list[str]:
    coverage = f"{row['datasets']} of {row['suite_size']}" + " (partial)" * (
        row["datasets"] < row["suite_size"]
    )
    if pd.isna(row["mean"]):
        return ["incomplete", "", coverage]
    return [format_score(row | {"too_few": False}), format_number(row["rank"], ".2f"), coverage]


def _build_dataset_rows(by_dataset: pd.DataFrame, methods: Sequence[tuple[str, str]]) -> list[Row]:
    cells: dict[tuple[int | str, str], dict[tuple[str, str], str]] = {}
    for row in to_records(by_dataset):
        score = format_score(row | {"too_few": False})
        cells.setdefault((row["shots"], row["dataset"]), {})[row["method"], row["source"]] = score
    return [
        Row([str(shots), dataset, *(cells[shots, dataset].get(method, NOT_RUN) for method in methods)])
        for shots, dataset in sorted(cells, key=lambda key: get_shots_sort_key(key[0]))
    ]


def _list_notes(members: Sequence[StudyResults]) -> list[str]:
    pretraining = dict.fromkeys(study.info.protocol.pretraining for study in members)
    notes = [f"{members[0].info.protocol.recipe} recipe; pre-training: {format_list(pretraining)}."]
    notes += dict.fromkeys(
        note for study in members for note in (*study.warnings, *study.format_pretraining_notes())
    )
    notes.append(INTERVAL_NOTE)
    if all(study.info.has_fixed_shots for study in members):
        notes.append(FIXED_SHOTS_NOTE)
    return notes
