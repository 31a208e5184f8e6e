"""The public plots. Each draws a frame of `load_results` on an `Axes`, and returns the `Axes`.

AP is drawn in points, as the mean over seeds with its 95% interval. Rows of different studies, splits or
shot counts are never averaged: a frame with several raises `UserError`, unless they are the x axis.
"""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
from matplotlib.axes import Axes

from fsodbench.analysis.storage.csv_tables import get_shots_sort_key
from fsodbench.analysis.storage.flags import select_current
from fsodbench.analysis.summary import summarise
from fsodbench.errors import UserError, format_unknown_name
from fsodbench.reports.formatting import IMPORTED_SUFFIX, format_score_name
from fsodbench.reports.frames import select_rows
from fsodbench.reports.plots import axes
from fsodbench.reports.style import PlotStyles, assign_styles
from fsodbench.reports.sweeps import resolve_setting, select_sweep

_SCORE_COLUMNS = ("value", "objects")


def plot_ap_by_shots(
    scores: pd.DataFrame, ax: Axes, *, metric: str = "ap50", group: str = "novel", size: str = "all"
) -> Axes:
    """Plot a line per method against the shot count. `scores` has a row per seed, as in `scores.csv`."""
    rows = _select_rows(scores, _SCORE_COLUMNS, "shots", metric=metric, group=group, size=size)
    shot_counts = sorted(set(rows["shots"]), key=get_shots_sort_key)
    styles = _assign_styles(rows)
    axes.plot_means_by_category(summarise(rows), "shots", shot_counts, ax, styles, connect=True)
    return _label_axes(ax, styles, "Shots of each class", group, metric)


def plot_ap_by_size(scores: pd.DataFrame, ax: Axes, *, metric: str = "ap50", group: str = "novel") -> Axes:
    """Plot each method in each size bin. A bin with too few objects has hollow markers."""
    rows = _select_rows(scores, (*_SCORE_COLUMNS, "size"), metric=metric, group=group)
    styles = _assign_styles(rows)
    axes.plot_means_by_category(summarise(rows), "size", list(rows["size"].unique()), ax, styles)
    return _label_axes(ax, styles, "Object size", group, metric)


def plot_ap_by_setting(
    scores: pd.DataFrame,
    ax: Axes,
    setting: str | None = None,
    *,
    metric: str = "ap50",
    group: str = "novel",
    size: str = "all",
) -> Axes:
    """Plot against a `setting` that a `grid` sweeps, with a line per method and value of other settings."""
    rows = _select_rows(scores, _SCORE_COLUMNS, metric=metric, group=group, size=size)
    setting, values = resolve_setting(rows["method"], setting)
    summary = select_sweep(summarise(rows), setting)
    styles = _assign_styles(summary)
    axes.plot_means_by_category(summary, "setting_value", values, ax, styles, connect=True)
    return _label_axes(ax, styles, setting, group, metric)


def plot_ap_by_cost(
    scores: pd.DataFrame,
    ax: Axes,
    cost: str = "gmacs",
    *,
    metric: str = "ap50",
    group: str = "novel",
    size: str = "all",
) -> Axes:
    """Plot against the column `cost`, which the caller has merged into `scores` from `cost.csv`."""
    rows = _select_rows(scores, (*_SCORE_COLUMNS, cost), metric=metric, group=group, size=size)
    costs = rows[["method", cost]].dropna().drop_duplicates()
    if costs.empty or costs["method"].duplicated().any():
        raise UserError(f"The column `{cost}` must have one value for each method.")
    summary = summarise(rows).merge(costs)
    styles = _assign_styles(summary)
    axes.plot_means_by_cost(summary, cost, ax, styles)
    return _label_axes(ax, styles, "GMACs" if cost == "gmacs" else cost, group, metric)


def plot_paired_gains(
    paired: pd.DataFrame,
    ax: Axes,
    method: str,
    *,
    metric: str = "ap50",
    group: str = "novel",
    size: str = "all",
) -> Axes:
    """Plot `method` minus each baseline, from `paired.csv`. An unresolved difference has a hollow marker."""
    columns = ("difference", "baseline", "low", "high", "verdict")
    rows = _select_rows(paired, columns, method=method, metric=metric, group=group, size=size)
    rows = rows.assign(method=rows["baseline"])
    styles = _assign_styles(rows)
    axes.plot_gains(rows, ax, styles)
    ax.set_yticks(range(len(styles)), [style.name for style in styles.values()], parse_math=False)
    ax.set_ylim(len(styles) - 0.5, -0.5)
    name = assign_styles([method])[method].name
    ax.set_xlabel(f"{format_score_name(group, metric)}: {name} minus each method", parse_math=False)
    return ax


def plot_error_types(errors: pd.DataFrame, ax: Axes, *, group: str = "novel", size: str = "all") -> Axes:
    """Plot the points of AP50 that each method loses to each error type, from `errors.csv`."""
    rows = _select_rows(errors, ("ap50_lost", "error"), group=group, size=size)
    return axes.plot_errors(rows, ax, _assign_styles(rows))


def _select_rows(
    frame: pd.DataFrame, required_columns: Sequence[str], x_column: str = "", **column_values: str
) -> pd.DataFrame:
    """Return the current rows that equal `column_values`. They must be of one study, split and shot count.

    The first of `required_columns` holds the plotted values.
    """
    for column in ("method", "shots", *required_columns, *column_values):
        if column not in frame:
            raise UserError(f"The frame has no column `{column}`; pass a table of `load_results`.")
    frame = select_current(frame)
    for column, value in column_values.items():
        if value not in (valid_values := set(frame[column])):
            raise UserError(format_unknown_name(column, value, map(str, valid_values)))
        frame = select_rows(frame, **{column: value})
    for column in ("study", "split", "shots"):
        if column != x_column and column in frame and len(values := frame[column].unique()) > 1:
            raise UserError(
                f"The frame has several values of `{column}` ({', '.join(map(str, values))}); select one."
            )
    if frame[required_columns[0]].isna().all():
        raise UserError(f"`{required_columns[0]}` is empty for {column_values}: there are no such objects.")
    return frame


def _assign_styles(rows: pd.DataFrame) -> PlotStyles:
    styles = assign_styles(list(rows["method"].unique()))
    if "source" in rows:
        for method in set(select_rows(rows, source="imported")["method"]):
            styles[method] = replace(styles[method], name=styles[method].name + IMPORTED_SUFFIX)
    return styles


def _label_axes(ax: Axes, styles: PlotStyles, x_label: str, group: str, metric: str) -> Axes:
    ax.set(xlabel=x_label, ylabel=format_score_name(group, metric))
    legend = ax.legend(handles=[style.create_legend_handle() for style in styles.values()])
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax
