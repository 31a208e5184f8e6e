"""Validate and query the data frames that reports read from a results directory."""

from pathlib import Path
from typing import cast

import pandas as pd

from fsodbench.errors import UserError
from fsodbench.reports.formatting import Record

# By table name: the required key columns, then the optional numeric columns.
TABLE_COLUMNS = {
    "scores": ("method dataset split shots group size metric source", "seed base_seed value objects"),
    "class_scores": ("method split shots group class size metric source", "seed value objects"),
    "errors": ("method split shots group size error", "seed count ap50_lost objects"),
    "paired": (
        "method baseline split shots group size metric verdict scope",
        "difference low high seeds base_seeds seeds_won p_holm seeds_needed "
        "units unit_variance image_variance bootstrap_variance",
    ),
    "cost": (
        "method split shots device precision",
        "classes height width params_total params_trainable gmacs latency_ms latency_p95_ms fps support_ms "
        "peak_memory_mb proposals threads",
    ),
    "keys": ("method split shots key", "seed"),
    "curves": ("method split stage shots", "seed step loss"),
    "map_scores": ("method split shots kind", "seed inside chance other_class maps"),
    "level_draw": ("method split shots", "seed query_stride support_stride share"),
    "query_overlap": ("method split shots class", "seed overlap chance"),
    "heatmaps/maps": (
        "method split shots class side kind picture array",
        "seed example index point_x point_y",
    ),
    "heatmaps/boxes": ("method split picture class", "example x1 y1 x2 y2 score"),
}
_OPTIONAL_TEXT_COLUMNS = {"cost": ["recipe"]}


def validate_table(frame: pd.DataFrame, name: str, path: Path) -> pd.DataFrame:
    """Return `frame` with the columns of `TABLE_COLUMNS[name]`, and no unknown one. Errors name `path`."""
    key_columns, numeric_columns = (columns.split() for columns in TABLE_COLUMNS[name])
    missing_columns = [column for column in key_columns if column not in frame.columns]
    if missing_columns and len(frame.columns):
        raise UserError(
            f"{path} has no column `{missing_columns[0]}`; its first line must name comma-separated columns."
        )
    text_columns = [column for column in _OPTIONAL_TEXT_COLUMNS.get(name, ()) if column in frame.columns]
    frame = frame.reindex(columns=[*key_columns, *text_columns, *numeric_columns])
    if frame["method"].isna().any() and name != "heatmaps/boxes":  # Ground-truth boxes have no method.
        raise UserError(f"{path}, row {frame['method'].isna().argmax() + 1}: `method` is empty.")
    for column in numeric_columns:
        values = pd.to_numeric(frame[column], errors="coerce")
        if (is_invalid := values.isna() & frame[column].notna()).any():
            raise UserError(
                f"{path}: `{column}` must be a number, not {frame[column][is_invalid].iloc[0]!r}."
            )
        frame[column] = values
    return frame


def select_rows(frame: pd.DataFrame, **column_values: object) -> pd.DataFrame:
    """Return the rows that equal `column_values` in each of those columns."""
    mask = pd.Series(True, frame.index).to_numpy()
    for column, value in column_values.items():
        mask = mask & (frame[column].to_numpy(object) == value)
    return frame.loc[mask]


def to_records(frame: pd.DataFrame) -> list[Record]:
    return cast(list[Record], frame.to_dict("records"))
