"""Plot tidy tables on an `Axes`. In a plot with a row per method, rows follow the order of `styles`."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fsodbench.reports.formatting import format_error_type, format_heading, format_number
from fsodbench.reports.frames import select_rows
from fsodbench.reports.plots.marks import draw_intervals, draw_lines, draw_matrix
from fsodbench.reports.style import PlotStyles


def _compute_limits(rows: pd.DataFrame, column: str, *included_values: float) -> tuple[float, float]:
    """Return axis limits in points. They contain every interval, since a clipped one appears narrower."""
    values = np.r_[included_values, rows[column], rows["low"], rows["high"]]
    low, high = 100 * np.nanmin(values), 100 * np.nanmax(values)
    margin = max(1, 0.06 * (high - low))
    return low - margin, high + margin


def _compute_ap_limits(summary: pd.DataFrame, *included_values: float) -> tuple[float, float]:
    low, high = _compute_limits(summary, "mean", *included_values)
    return max(0, low), min(100, high)


def _plot_means(
    summary: pd.DataFrame, x_column: str, ax: Axes, styles: PlotStyles, *, connect: bool = False
) -> None:
    """Plot rows of `summarise` against `x_column`. The marker is hollow if `too_few` is set."""
    points = summary.assign(position=summary[x_column], is_hollow=summary["too_few"])
    draw_intervals(points, "mean", ax, styles, connect=connect)
    ax.set_ylim(_compute_ap_limits(summary, 0))
    ax.grid(axis="y")


def plot_means_by_category(
    summary: pd.DataFrame,
    column: str,
    categories: Sequence[object],
    ax: Axes,
    styles: PlotStyles,
    *,
    connect: bool = False,
) -> Axes:
    """Plot means and intervals against `categories` of `column`, with a horizontal offset per method."""
    methods = [method for method in styles if method in set(summary["method"])]
    spacing = min(0.05 if connect else 0.16, (0.35 if connect else 0.8) / len(methods))
    offsets = {method: spacing * (index - (len(methods) - 1) / 2) for index, method in enumerate(methods)}
    positions = summary[column].map(list(categories).index).astype(float) + summary["method"].map(offsets)
    _plot_means(summary.assign(position=positions), "position", ax, styles, connect=connect)
    labels = [
        format_heading(str(value)) if column in ("size", "shots") else str(value) for value in categories
    ]
    ax.set_xticks(range(len(categories)), labels, parse_math=False)
    ax.set_xlim(-0.5, len(categories) - 0.5)
    return ax


def plot_means_by_cost(summary: pd.DataFrame, cost_column: str, ax: Axes, styles: PlotStyles) -> Axes:
    """Plot AP against a column of `cost.csv`. The x axis starts at zero, so distances show ratios."""
    _plot_means(summary, cost_column, ax, styles)
    ax.set(xlim=(0, 1.12 * summary[cost_column].max() or 1), ylim=_compute_ap_limits(summary))
    ax.xaxis.set_major_locator(MaxNLocator(4))
    return ax


def _plot_interval_rows(
    rows: pd.DataFrame, column: str, hollow_mask: "pd.Series[bool]", ax: Axes, styles: PlotStyles
) -> Axes:
    points = rows.assign(position=rows["method"].map(list(styles).index), is_hollow=hollow_mask)
    draw_intervals(points, column, ax, styles, is_horizontal=True)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 3, 4, 5, 10], integer=True))
    ax.grid(axis="x", color="0.85")
    return ax


def plot_means_by_method(summary: pd.DataFrame, ax: Axes, styles: PlotStyles) -> Axes:
    """Plot means and intervals, one row per method. The marker is hollow if `too_few` is set."""
    if summary["mean"].notna().any():
        ax.set_xlim(_compute_ap_limits(summary))
    return _plot_interval_rows(summary, "mean", summary["too_few"], ax, styles)


def plot_gains(paired: pd.DataFrame, ax: Axes, styles: PlotStyles) -> Axes:
    """Plot differences from one baseline, one row per method. The marker is hollow if it is unresolved."""
    ax.axvline(0, color="0.3", linewidth=0.6)
    ax.set_xlim(_compute_limits(paired, "difference", 0))
    return _plot_interval_rows(paired, "difference", ~paired["verdict"].isin(["better", "worse"]), ax, styles)


def plot_errors(errors: pd.DataFrame, ax: Axes, styles: PlotStyles) -> Axes:
    """Plot `ap50_lost` as a matrix of methods by error types."""
    matrix = 100 * errors.pivot_table("ap50_lost", "method", "error", sort=False).reindex(list(styles))
    column_labels = [textwrap.fill(format_error_type(error_type), 11) for error_type in matrix.columns]
    row_labels = [textwrap.fill(style.name, 24) for style in styles.values()]
    draw_matrix(matrix, row_labels, column_labels, max(1, matrix.max().max()), ".1f", ax)
    ax.tick_params("x", labelrotation=90)
    return ax


def plot_learning_curves(curves: pd.DataFrame, ax: Axes, styles: PlotStyles) -> Axes:
    """Plot each method's loss in a separate row and scale, averaged over seeds in 40 bins of steps."""
    lines = []
    for method, rows in curves.groupby("method", sort=False):
        row_index = list(styles).index(str(method))
        progress = rows["step"] / max(1, rows["step"].max())
        loss = rows.groupby(np.ceil(40 * progress).clip(lower=1) * 2.5)["loss"].mean()  # By percent of steps.
        # The initial losses are often many times the later ones, and would compress the rest of the curve.
        visible = loss.loc[loss.index > 10]
        normalised = (visible - visible.min()) / (visible.max() - visible.min() or 1)
        lines.append(
            pd.DataFrame({"method": method, "x": visible.index, "y": row_index + 0.4 - 0.8 * normalised})
        )
        third_quarter, last_quarter = (
            loss.loc[(loss.index > end - 25) & (loss.index <= end)].mean() for end in (75, 100)
        )
        if third_quarter > 0:
            change = format_number(100 * (last_quarter / third_quarter - 1), "+.0f")
            ax.text(140, row_index, f"{change}%", ha="right", va="center_baseline", size=6.5, in_layout=False)
    draw_lines(pd.concat(lines, ignore_index=True), ax, styles)
    ax.set(xlim=(0, 142), xticks=(0, 50, 100))
    ax.set_xlabel("Percent of steps", fontsize=6.5)
    return ax


def plot_cross_level_attention(fractions: pd.DataFrame, method: str, ax: Axes) -> Axes:
    """Plot the percentage of each query level's attention on each support level."""
    matrix = select_rows(fractions, method=method).pivot_table("share", "query_stride", "support_stride")
    row_labels, column_labels = ([f"{stride:g}" for stride in strides] for strides in matrix.axes)
    draw_matrix(100 * matrix, row_labels, column_labels, 100, ".0f", ax)
    return ax
