"""Draw lines, intervals and matrices with seaborn.

Each function imports seaborn, because that loads pyplot and `scipy.stats`, which no other command needs.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes

from fsodbench.reports.formatting import format_number
from fsodbench.reports.style import PlotStyles


def draw_lines(vertices: pd.DataFrame, ax: Axes, styles: PlotStyles, units: str | None = None) -> None:
    """Connect the `x` and `y` of each `method`, or of each value of the column `units`, in row order."""
    import seaborn as sns

    if len(vertices):
        palette = {method: style.colour for method, style in styles.items()}
        options: dict[str, Any] = {"estimator": None, "sort": False, "legend": False}
        sns.lineplot(vertices, x="x", y="y", hue="method", units=units, palette=palette, ax=ax, **options)
        ax.set(xlabel="", ylabel="")


def draw_intervals(
    points: pd.DataFrame,
    value_column: str,
    ax: Axes,
    styles: PlotStyles,
    *,
    is_horizontal: bool = False,
    connect: bool = False,
) -> None:
    """Draw a marker and a line from `low` to `high` at each row's `position`, converted to points.

    `points` also has the columns `method` and `is_hollow`. With `connect`, a line joins a method's markers.
    """
    import seaborn as sns

    points = points.dropna(subset=[value_column, "position"]).sort_values("position", kind="stable")
    if (points := points.reset_index(drop=True)).empty:
        return

    def compute_vertices(column: str) -> pd.DataFrame:
        coordinates = points["position"].astype(float), 100 * points[column].astype(float)
        x, y = coordinates[::-1] if is_horizontal else coordinates
        return pd.DataFrame({"method": points["method"], "point": points.index, "x": x, "y": y}).dropna()

    markers = compute_vertices(value_column)
    if connect:
        draw_lines(markers, ax, styles)
    draw_lines(pd.concat(map(compute_vertices, ("low", "high")), ignore_index=True), ax, styles, "point")
    colours = [styles[method].colour for method in points["method"]]
    sns.scatterplot(
        markers,
        x="x",
        y="y",
        style="method",
        markers={method: style.marker for method, style in styles.items()},
        facecolor=[
            "white" if is_hollow else colour
            for colour, is_hollow in zip(colours, points["is_hollow"], strict=True)
        ],
        edgecolor=colours,
        linewidth=rcParams["lines.markeredgewidth"],
        legend=False,
        clip_on=False,
        in_layout=False,
        zorder=3,
        ax=ax,
    )
    ax.set(xlabel="", ylabel="")


def draw_matrix(
    matrix: pd.DataFrame,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    max_value: float,
    format_spec: str,
    ax: Axes,
) -> None:
    """Draw the values as text, on a colour scale from zero to `max_value`."""
    import seaborn as sns

    sns.heatmap(
        matrix.to_numpy(),
        annot=matrix.map(format_number, format_spec=format_spec).to_numpy(),
        annot_kws={"size": "small", "in_layout": False},
        fmt="",
        cmap="Blues",
        vmin=0,
        vmax=max_value,
        cbar=False,
        xticklabels=False,
        yticklabels=False,
        ax=ax,
    )
    for axis, labels in ((ax.xaxis, column_labels), (ax.yaxis, row_labels)):
        axis.set_ticks([index + 0.5 for index in range(len(labels))], labels, size="small", parse_math=False)
    ax.tick_params(length=0)
