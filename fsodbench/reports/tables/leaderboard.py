"""Tables in the usual layout of papers: a row per method, one interval format, and the best in bold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import isnan, sqrt

import pandas as pd
from scipy.special import stdtrit

from fsodbench.reports.formatting import (
    DAGGER,
    NO_OBJECTS,
    NOT_RUN,
    OBJECT_COUNT_NOTE,
    Record,
    format_heading,
    format_list,
    format_points,
    format_score_name,
    format_shots,
    format_size_bin,
    has_interval,
)
from fsodbench.reports.selection import Selection
from fsodbench.reports.study import Setting, StudyResults
from fsodbench.reports.style import PlotStyle, PlotStyles
from fsodbench.reports.sweeps import remove_setting, resolve_setting
from fsodbench.reports.tables.table import Row, Table

_INTERVAL_NOTES = {
    "margin": " ± half its 95% t-interval",
    "bounds": " with its 95% t-interval",
    "std": " ± the standard deviation",
    "none": "",
}
_DATA_COLUMNS = (
    *("study", "method", "split", "shots", "group", "size", "metric", "source"),
    *("mean", "std", "low", "high", "seeds", "objects", "pretraining"),
)

# A method's label or a sweep's line, and whether it is imported. Imported and measured scores share no row.
_RowKey = tuple[str, bool]


@dataclass(frozen=True)
class _Column:
    study: StudyResults
    setting: Setting
    size: str
    labels: dict[str, str]  # The method's label, by the key of `styles` that names its row.
    styles: PlotStyles
    group_heading: str
    heading: str


def build_leaderboard(studies: Sequence[StudyResults], selection: Selection) -> Table:
    """Return the selected means. Several studies are groups of columns, and are never averaged."""
    methods = selection.list_methods(studies)
    columns = list(_list_columns(studies, selection, methods))
    row_styles = _get_row_styles(columns, methods)
    scores = [
        [_get_score(column, key, selection, use_path=len(studies) > 1) for column in columns]
        for key in row_styles
    ]
    best_means = [_find_best_mean(column_scores) for column_scores in zip(*scores, strict=True)]
    rows = []
    for style, row_scores in zip(row_styles.values(), scores, strict=True):
        bold_columns = frozenset(
            index + 1
            for index, (score, best_mean) in enumerate(zip(row_scores, best_means, strict=True))
            if score and format_points(score["mean"]) == best_mean
        )
        cells = [style.name, *(_format_cell(score, selection.interval) for score in row_scores)]
        rows.append(Row(cells, colour=style.colour, bold_columns=bold_columns))
    records = [score for row_scores in scores for score in row_scores if score]
    size_clause = "" if selection.size == "all" else f" on {format_size_bin(selection.size)}"
    group_headings = [column.group_heading for column in columns]
    return Table(
        f"leaderboard_{selection.metric}",
        "files",
        format_score_name(selection.group, selection.metric) + size_clause,
        ["Method", *(column.heading for column in columns)],
        rows if records else [],
        pd.DataFrame(records, columns=list(_DATA_COLUMNS)),
        _build_notes(studies, selection, records, has_bold=any(best_means)),
        column_groups=["", *group_headings] if any(group_headings) else (),
    )


def build_leaderboard_files(studies: Sequence[StudyResults]) -> list[Table]:
    """Return the default leaderboard of each metric that has scores."""
    metrics = dict.fromkeys(metric for study in studies for metric in study.metrics)
    tables = (build_leaderboard(studies, Selection(metric=metric)) for metric in metrics)
    return [table for table in tables if table.rows]


def build_leaderboard_charts(studies: Sequence[StudyResults], section: str, title: str) -> Iterator[Table]:
    """Yield a leaderboard for each value of the page's menus of metric, group and size."""
    options = (
        dict.fromkeys(value for study in studies for value in getattr(study, name))
        for name in ("metrics", "groups", "sizes")
    )
    for metric, group, size in product(*options):
        table = build_leaderboard(studies, Selection(metric=metric, group=group, size=size))
        if table.rows:
            filters = {"metric": metric, "group": group, "size": size}
            yield replace(table, section=section, title=f"{table.title} {title}", filters=filters)


def _list_columns(
    studies: Sequence[StudyResults], selection: Selection, methods: Sequence[str]
) -> Iterator[_Column]:
    for study in studies:
        labels = {method: method for method in methods if method in study.styles}
        study_heading = [study.name] * (len(studies) > 1)
        for setting in selection.list_settings(study):
            create_column = partial(_Column, study, setting)
            if selection.layout == "shots":
                split_heading = [f"Split {setting[0]}"] * (len(study.splits) > 1)
                headings = ", ".join([*study_heading, *split_heading]), format_shots(setting[1])
                yield create_column(selection.size, labels, study.styles, *headings)
                continue
            group_heading = ", ".join([*study_heading, study.format_setting(setting)])
            if selection.layout == "sizes":
                for size in study.sizes:
                    yield create_column(size, labels, study.styles, group_heading, format_heading(size))
                continue
            name, values = resolve_setting(methods, selection.setting)
            styles = study.assign_sweep_styles(labels, name)
            parsed = {label: remove_setting(label, name) for label in labels}
            for value in values:
                if variants := {line: label for label, (line, other) in parsed.items() if other == value}:
                    yield create_column(selection.size, variants, styles, f"{name}, {group_heading}", value)


def _get_row_styles(columns: Sequence[_Column], methods: Sequence[str]) -> dict[_RowKey, PlotStyle]:
    """Return the rows in the order of `methods`. A name has a dagger if it has one in any study."""
    cells = [(column, line, label) for column in columns for line, label in column.labels.items()]
    styles: dict[_RowKey, PlotStyle] = {}
    for column, line, label in sorted(cells, key=lambda cell: methods.index(cell[2])):
        key = line, label in column.study.imported_methods
        if key not in styles or DAGGER in column.styles[line].name:
            styles[key] = column.styles[line]
    return styles


def _get_score(column: _Column, row_key: _RowKey, selection: Selection, *, use_path: bool) -> Record | None:
    """With `use_path`, `study` is the relative path, because two directories can hold studies of one name."""
    study = column.study
    line, is_imported = row_key
    label = column.labels.get(line, "")
    key = label, column.setting, selection.group, column.size, selection.metric
    if (score := study.get_score(*key)) is None or is_imported != (label in study.imported_methods):
        return None
    return score | {
        "study": study.name if use_path else study.info.name,
        "std": study.get_seed_deviation(*key),
        "pretraining": None if is_imported else study.info.get_pretraining(label),
        "missing_seed_count": len(study.missing_seeds.get((label, column.setting), ())),
    }


def _find_best_mean(scores: Sequence[Record | None]) -> str | None:
    """Return the highest mean as printed, so that visible ties are all bold. One method has no best."""
    means = [score["mean"] for score in scores if score and not isnan(score["mean"])]
    return format_points(max(means)) if len(means) > 1 else None


def _format_cell(score: Record | None, interval: str) -> str:
    if score is None:
        return NOT_RUN
    if isnan(score["mean"]):
        return NO_OBJECTS
    text = format_points(score["mean"])
    if has_interval(score) and interval == "bounds":
        text += f" [{format_points(score['low'])}, {format_points(score['high'])}]"
    elif has_interval(score) and interval != "none":
        # The stored bounds are clipped to [0, 1], so the margin cannot be derived from them.
        factor = 1 if interval == "std" else stdtrit(score["seeds"] - 1, 0.975) / sqrt(score["seeds"])
        text += f" ± {format_points(factor * score['std'])}"
    text += "*" * bool(score["too_few"])
    if missing_count := score["missing_seed_count"]:
        text += f" ({score['seeds']}/{score['seeds'] + missing_count})"
    return text


def _build_notes(
    studies: Sequence[StudyResults], selection: Selection, scores: Sequence[Record], *, has_bold: bool
) -> list[str]:
    methods = selection.list_methods(studies)
    notes = [
        f"{study.name}: " * (len(studies) > 1) + study.format_footer(methods=methods) for study in studies
    ]
    seed_counts = sorted({score["seeds"] for score in scores})
    if seed_counts == [1]:
        notes.append("One seed.")
    elif seed_counts:
        counts = format_list(seed_counts).replace(" and ", " or ")
        notes.append(f"Mean over {counts} seeds{_INTERVAL_NOTES[selection.interval]}.")
    has_equal_scores = any(
        score["seeds"] > 1 and not isnan(score["mean"]) and not has_interval(score) for score in scores
    )
    if has_equal_scores and selection.interval != "none":
        notes.append("Equal scores on all seeds give no interval.")
    if any(score["missing_seed_count"] for score in scores):
        notes.append("(n/m): n of m seeds run.")
    if has_bold:
        notes.append("Bold marks a column's highest mean, whether or not its lead is significant.")
    if any(score["too_few"] and not isnan(score["mean"]) for score in scores):
        notes.append(OBJECT_COUNT_NOTE)
    return notes
