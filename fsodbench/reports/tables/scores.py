"""The tables of one study's scores, errors and attention statistics."""

from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd

from fsodbench.reports.formatting import (
    INTERVAL_NOTE,
    METRIC_NAMES,
    NO_OBJECTS,
    NOT_RUN,
    OBJECT_COUNT_NOTE,
    format_error_type,
    format_heading,
    format_number,
    format_points,
    format_score,
    format_size_bin,
)
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.cost import build_cost_table
from fsodbench.reports.tables.gains import build_gain_table, build_seed_spread_table
from fsodbench.reports.tables.method_rows import TableColumn, build_method_table
from fsodbench.reports.tables.outdated import build_outdated_rows
from fsodbench.reports.tables.table import Row, Table, get_row_filters


def build_study_tables(study: StudyResults) -> list[Table]:
    """Return the tables that are written to files, omitting those without stored results."""
    tables = [build_cost_table(study)]
    for split in study.splits:
        for metric in study.metrics:
            tables += [build_accuracy_table(study, split, metric), build_gain_table(study, split, metric)]
        tables += [
            replace(_build_class_table(study, split, "ap50", "all"), section="files"),
            build_seed_spread_table(study, split),
            _build_error_table(study, split),
            _build_map_score_table(study, split),
            _build_overlap_table(study, split),
        ]
    return [table for table in tables if table.rows]


def build_ranking_charts(study: StudyResults) -> list[Table]:
    """Return the methods sorted by mean, for each size bin, with intervals for the page's error bars."""
    charts = (_build_ranking_chart(study, *key) for key in product(study.splits, study.metrics))
    return [chart for chart in charts if chart.rows]


def build_class_charts(study: StudyResults) -> list[Table]:
    """Return the scores by class for each value of the page's menus of split, metric and size."""
    charts = (_build_class_table(study, *key) for key in product(study.splits, study.metrics, study.sizes))
    return [chart for chart in charts if chart.rows]


def build_accuracy_table(study: StudyResults, split: str, metric: str) -> Table:
    data = select_rows(study.summary, split=split, metric=metric)
    rows = []
    for shots, group in product(study.shots, study.groups):
        filters = {"shots": str(shots), "group": group}
        for method in study.methods:
            style = study.styles[method]
            scores = [study.get_score(method, (split, shots), group, size, metric) for size in study.sizes]
            seed_count = study.format_seed_count(method, (split, shots))
            rows.append(Row([style.name, *map(format_score, scores), seed_count], filters, style.colour))
        rows += build_outdated_rows(study, filters, split=split, shots=shots, group=group, metric=metric)
        object_counts = select_rows(data, shots=shots, group=group).groupby("size")["objects"].max()
        if len(object_counts):
            cells = [format_number(object_counts.get(size, 0), ".0f") for size in study.sizes]
            rows.append(Row(["Objects", *cells, ""], filters))
    if len(outdated := select_rows(study.outdated_summary, split=split, metric=metric)):
        data = pd.concat([frame for frame in (data.assign(outdated=False), outdated) if len(frame)])
    return Table(
        study.get_file_name(metric, split),
        "accuracy",
        study.format_title(f"{METRIC_NAMES[metric]} by object size", split),
        ["Method", *map(format_heading, study.sizes), "Seeds"],
        rows,
        data,
        [study.format_footer(), INTERVAL_NOTE, *[OBJECT_COUNT_NOTE] * bool(data["too_few"].any())],
        {"split": split, "metric": metric},
    )


def _build_ranking_chart(study: StudyResults, split: str, metric: str) -> Table:
    data = select_rows(study.summary, split=split, metric=metric)
    data = data.sort_values("mean", ascending=False, kind="stable")
    rows = [
        Row(
            [
                study.styles[row["method"]].name,
                format_score(row),
                study.format_seed_count(row["method"], (split, row["shots"])),
            ],
            get_row_filters(row),
            study.styles[row["method"]].colour,
            (row["low"], row["mean"], row["high"]),
        )
        for row in to_records(data)
    ]
    return Table(
        "ranking",
        "leaderboard",
        study.format_title(f"Methods by mean {METRIC_NAMES[metric]}", split),
        ["Method", METRIC_NAMES[metric], "Seeds"],
        rows,
        data,
        [study.format_footer(), INTERVAL_NOTE, *[OBJECT_COUNT_NOTE] * bool(data["too_few"].any())],
        {"split": split, "metric": metric},
    )


def _build_class_table(study: StudyResults, split: str, metric: str, size: str) -> Table:
    data = (
        select_rows(study.get_table("class_scores"), split=split, size=size, metric=metric)
        .groupby(["shots", "group", "class", "method", "source"], sort=False)
        .agg(mean=("value", "mean"), seeds=("value", "size"), objects=("objects", "max"))
        .reset_index()
    )
    blocks: dict[tuple[int | str, str], dict[tuple[str, str], dict[str, str]]] = {}
    for row in to_records(data):
        block = blocks.setdefault((row["shots"], row["group"]), {})
        by_method = block.setdefault((row["class"], format_number(row["objects"], ".0f")), {})
        by_method[row["method"]] = format_points(row["mean"]) or NO_OBJECTS
    rows = []
    for (shots, group), block in blocks.items():
        block["Seeds", ""] = {
            method: study.format_seed_count(method, (split, shots)) for method in study.methods
        }
        filters = {"shots": str(shots), "group": group}
        rows += [
            Row([*leading_cells, *(by_method.get(method, NOT_RUN) for method in study.methods)], filters)
            for leading_cells, by_method in block.items()
        ]
    size_clause = "" if size == "all" else f" on {format_size_bin(size)}"
    return Table(
        study.get_file_name("classes", split),
        "classes",
        study.format_title(f"{METRIC_NAMES[metric]} by class{size_clause}", split),
        ["Class", "Objects", *(study.styles[method].name for method in study.methods)],
        rows,
        data,
        [study.format_footer(), "Means over seeds."],
        {"split": split, "metric": metric, "size": size},
    )


def compute_mean_errors(study: StudyResults, split: str) -> pd.DataFrame:
    """Return the count and the AP50 loss of each error type, as means over seeds."""
    return (
        select_rows(study.get_table("errors"), split=split)
        .groupby(["shots", "group", "size", "method", "error"], sort=False)
        .agg(ap50_lost=("ap50_lost", "mean"), count=("count", "mean"), seeds=("seed", "size"))
        .reset_index()
        .dropna(subset="ap50_lost")
    )


def _build_error_table(study: StudyResults, split: str) -> Table:
    data = compute_mean_errors(study, split)
    error_types = list(data["error"].unique())
    cells: dict[tuple[Any, ...], dict[str, str]] = {}
    for row in to_records(data):
        by_type = cells.setdefault((row["shots"], row["group"], row["size"], row["method"]), {})
        by_type[row["error"]] = f"{format_points(row['ap50_lost'])} ({format_number(row['count'], '.0f')})"
    rows = [
        Row(
            [
                study.styles[method].name,
                *(by_type.get(error_type, "") for error_type in error_types),
                study.format_seed_count(method, (split, shots)),
            ],
            {"shots": str(shots), "group": group, "size": size},
            study.styles[method].colour,
        )
        for (shots, group, size, method), by_type in cells.items()
    ]
    note = (
        "Points of AP50 gained by correcting one error type alone and, in parentheses, its count; "
        "means over seeds. The gains do not sum to the missing AP."
    )
    return Table(
        study.get_file_name("errors", split),
        "errors",
        study.format_title("AP50 lost to each error type", split),
        ["Method", *map(format_error_type, error_types), "Seeds"],
        rows,
        data,
        [study.format_footer(), note],
        {"split": split},
    )


def _build_map_score_table(study: StudyResults, split: str) -> Table:
    means = {column: (column, "mean") for column in ("inside", "chance", "other_class")}
    data = (
        select_rows(study.get_table("map_scores"), split=split)
        .groupby(["shots", "method", "kind"], sort=False)
        .agg(**means, maps=("maps", "sum"), seeds=("seed", "size"))
        .reset_index()
    )
    columns = [
        TableColumn("kind", "Map", format_heading),
        *(TableColumn(column, format_heading(column), format_points) for column in means),
        TableColumn("maps", "Maps", "{:.0f}".format),
    ]
    note = (
        "Percent of a map inside the ground-truth boxes of its class, as a mean over seeds. Chance is the "
        "percent of the image in those boxes; other class is the same map for another class's supports."
    )
    table = build_method_table(
        study, split, "map_scores", "maps", "Localisation of the maps", data, columns, note
    )
    return replace(table, text_column_count=2)


def _build_overlap_table(study: StudyResults, split: str) -> Table:
    data = (
        select_rows(study.get_table("query_overlap"), split=split)
        .groupby(["shots", "method"], sort=False)
        .agg(overlap=("overlap", "mean"), chance=("chance", "mean"), seeds=("seed", "nunique"))
        .reset_index()
    )
    columns = [TableColumn(column, format_heading(column), format_points) for column in ("overlap", "chance")]
    note = (
        "Overlap, in percent, of the attention of two feature queries of a class over a support: 100 if "
        "their maps are identical, 0 if disjoint. Chance is the same with one map's cells shuffled, and is "
        "high for uniform maps. Means over shots, classes and seeds."
    )
    title = "Attention overlap between feature queries"
    return build_method_table(study, split, "query_overlap", "maps", title, data, columns, note)
