"""Split a table into views, one per menu selection, each with its axis and its downloads."""

import csv
import gzip
import io
import json
import math
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.ticker import MaxNLocator

from fsodbench.analysis.storage.csv_tables import encode_csv
from fsodbench.reports.formatting import format_selection
from fsodbench.reports.tables.table import Row, Table, format_latex_label, to_latex, to_markdown

_TICK_LOCATOR = MaxNLocator(5, steps=[1, 2, 5, 10], integer=True)


@dataclass(frozen=True)
class TableView:
    """The rows that the page shows when the menus match `filters`."""

    filters: dict[str, str]
    description: str
    rows: Sequence[Row]
    ticks: Sequence[float]  # Of the error bars' axis, in points; empty if the table has no bars.
    download_index: int | None  # None if the view is the whole of a table's files.

    def compute_position(self, points: float) -> float:
        """Return the position of a value on the axis, in percent."""
        return round(100 * (points - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)

    def compute_bar_positions(self, row: Row) -> list[float]:
        """Return the positions of the row's low, mean and high, or [] if it has no mean."""
        if row.interval is None or math.isnan(mean := row.interval[1]):
            return []
        return [self.compute_position(100 * (mean if math.isnan(value) else value)) for value in row.interval]


def compute_ticks(fractions: Iterable[float]) -> list[float]:
    """Return round ticks, in points, whose range contains zero and every value."""
    points = [0.0, *(100 * value for value in fractions if not math.isnan(value))]
    # The locator's first and last ticks can be superfluous, but never fall short of the range.
    low, high = min(points), max(*points, min(points) + 1)
    ticks = _TICK_LOCATOR.tick_values(low, high)
    step = ticks[1] - ticks[0]
    return [float(tick) + 0.0 for tick in ticks if low - step < tick < high + step]


def _list_name_parts(table: Table, row_filters: Mapping[str, str]) -> list[str]:
    """Return the menu values that the table's name and label do not already contain."""
    filters = {**table.filters, **row_filters}
    parts = (
        f"{key}{value}" if key in ("split", "shots") else value
        for key, value in filters.items()
        if key != "study"
    )
    return [part for part in parts if part not in table.name.split("_")]


class ViewBuilder:
    """Collects the downloads of a page's views, which the page embeds compressed."""

    def __init__(self, method_names: Mapping[str, str]) -> None:
        self._method_names = method_names
        self._downloads: list[dict[str, str]] = []

    def build_views(self, table: Table, *, has_files: bool) -> list[TableView]:
        groups = table.group_rows()
        if has_files and not table.filter_headings:
            return [TableView({}, "", table.rows, (), None)]
        header, *records = csv.reader(io.StringIO(encode_csv(table.data).decode(), newline=""))
        columns = {key: table.data[key].astype(str).to_numpy() for key in groups[0][0] if key in table.data}
        views = []
        for filters, rows in groups:
            description = format_selection(filters, self._method_names)
            view = replace(
                table,
                title=f"{table.title} ({description})" if description else table.title,
                rows=[replace(row, filters={}) for row in rows],
                label=format_latex_label(
                    table.label.removeprefix("tab:") or table.name, *_list_name_parts(table, filters)
                ),
            )
            mask = np.ones(len(records), bool)
            for key, values in columns.items():
                mask &= values == filters[key]
            text = io.StringIO()
            csv.writer(text).writerows([header, *(records[index] for index in np.flatnonzero(mask))])
            self._downloads.append(
                {
                    "name": view.label.removeprefix("tab:"),
                    "csv": text.getvalue(),
                    "md": to_markdown(view),
                    "tex": to_latex(view),
                }
            )
            bounds = [value for row in rows for value in row.interval or ()]
            ticks = compute_ticks(bounds) if bounds else ()
            views.append(TableView(filters, description, rows, ticks, len(self._downloads) - 1))
        return views

    def encode_downloads(self) -> str:
        return b64encode(gzip.compress(json.dumps(self._downloads).encode(), mtime=0)).decode()
