"""Format a tidy frame that has a row for each method and shot count."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from fsodbench.reports.frames import to_records
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.table import Row, Table


class TableColumn(NamedTuple):
    name: str
    heading: str
    format_value: Callable[[Any], str]


def build_method_table(
    study: StudyResults,
    split: str,
    stem: str,
    section: str,
    title: str,
    data: pd.DataFrame,
    columns: Sequence[TableColumn],
    note: str,
) -> Table:
    """Return a table of the method's name, `columns` and the seed count, filtered by `split` and shots."""
    rows = [
        Row(
            [
                study.styles[row["method"]].name,
                *(column.format_value(row[column.name]) for column in columns),
                str(row["seeds"]),
            ],
            {"shots": str(row["shots"])},
            study.styles[row["method"]].colour,
        )
        for row in to_records(data)
    ]
    return Table(
        study.get_file_name(stem, split),
        section,
        study.format_title(title, split),
        ["Method", *(column.heading for column in columns), "Seeds"],
        rows,
        data,
        [study.format_footer(methods=set(data["method"])), note],
        {"split": split},
    )
