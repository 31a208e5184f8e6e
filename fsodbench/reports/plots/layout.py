"""Create empty figures: panels, a footer, and either a legend or a label for each row."""

import textwrap
from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fsodbench.reports.plots.rendering import COLUMN_WIDTH_IN

_MAX_PANEL_COLUMNS = 4
_LABEL_WRAP_WIDTH = 24


def create_figure(
    legend_handles: Sequence[Line2D],
    footer: str,
    row_count: int = 1,
    column_count: int = 1,
    height_in: float = 1.9,
    width_in: float = COLUMN_WIDTH_IN,
    **subplot_options: Any,
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a grid of panels between a legend and a footer."""
    label_lengths = [len(str(handle.get_label())) for handle in legend_handles]
    legend_column_count = _count_legend_columns(label_lengths, round(width_in * 16))
    footer_lines = textwrap.wrap(footer, round(width_in * 20))
    height_in += 0.15 * ceil(len(legend_handles) / legend_column_count) + 0.1 * len(footer_lines)
    figure = Figure((width_in, round(height_in, 1)), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False, **subplot_options)
    if legend_handles:
        figure.legend(
            handles=legend_handles, loc="outside upper center", ncols=legend_column_count, borderpad=0
        )
    figure.supxlabel("\n".join(footer_lines), fontsize=6, color="0.35")
    return figure, list(axes.flat)


def _count_legend_columns(label_lengths: Sequence[int], line_length: int) -> int:
    """Return the most columns whose longest labels and markers fit in `line_length` characters."""
    for column_count in range(len(label_lengths), 1, -1):
        if sum(max(column) + 4 for column in np.array_split(label_lengths, column_count)) <= line_length:
            return ceil(len(label_lengths) / ceil(len(label_lengths) / column_count))
    return 1


def create_row_figure(
    names: Sequence[str], titles: Sequence[str], heading: str, footer: str, row_height_in: float = 0.125
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a panel per title and a labelled row per name. It needs no colour legend."""
    row_count = ceil(len(titles) / _MAX_PANEL_COLUMNS)
    column_count = ceil(len(titles) / row_count)
    labels = [textwrap.fill(name, _LABEL_WRAP_WIDTH) for name in names]
    row_height_in = max(row_height_in, 0.11 * max(label.count("\n") + 1 for label in labels))
    height_in = 0.2 + row_count * (0.55 + row_height_in * len(names))
    figure, axes = create_figure([], footer, row_count, column_count, height_in)
    figure.suptitle(textwrap.fill(heading, 56), fontsize=7.5)
    for ax in axes[len(titles) :]:
        ax.remove()
    for index, (title, ax) in enumerate(zip(titles, axes, strict=False)):
        ax.set_title(title, fontsize=7, pad=3)
        ax.set(yticks=[], ylim=(len(names) - 0.5, -0.5))
        if index % column_count == 0:
            ax.set_yticks(range(len(names)), labels)
        ax.tick_params(labelsize=6.5, length=2, pad=2)
        ax.tick_params("y", length=0)
        ax.spines["left"].set_visible(False)
        # Alternate rows are shaded, because only the first panel has labels.
        bands = [(row - 0.5, row + 0.5) for row in range(0, len(names), 2)]
        vertices = [[(0, top), (1, top), (1, bottom), (0, bottom)] for top, bottom in bands]
        shading = PolyCollection(vertices, transform=ax.get_yaxis_transform(), color="0.95", lw=0, zorder=0)
        ax.add_collection(shading, autolim=False)
    return figure, axes[: len(titles)]
