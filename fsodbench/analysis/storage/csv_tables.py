"""CSV tables with deterministic bytes, in which names keep their string type."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from fsodbench.data.files import write_file
from fsodbench.errors import UserError

# Read as text even where every value looks like a number. A column that holds users' names belongs here.
TEXT_COLUMNS = (
    *("study", "method", "baseline", "dataset", "split", "group", "size", "class", "other", "label"),
    *("image", "file", "name", "key", "device", "test_images", "shot_source", "recipe", "pretraining"),
    *("archive", "predicted_class", "confused_with"),
)
# A spreadsheet evaluates a cell with one of these prefixes as a formula, unless an apostrophe precedes it.
_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|['\t\r]")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    write_file(path, encode_csv(frame))


def encode_csv(frame: pd.DataFrame) -> bytes:
    """A table without its index. Floats keep 12 significant digits, and NaN is an empty cell."""
    cells = frame.rename(columns=_escape_formula)
    for name in cells.columns:
        if name == "shots":
            cells[name] = _parse_shots(cells[name]).astype("string")
        elif not pd.api.types.is_numeric_dtype(cells[name]):
            cells[name] = cells[name].map(_escape_formula)
    options: dict[str, Any] = {
        "lineterminator": "\n",
        "float_format": lambda value: repr(round_as_stored(value)),
    }
    text = cells.to_csv(None, index=False, **options)
    if "\r" in text:  # Minimal quoting leaves a carriage return unquoted, where it would end the row.
        text = cells.to_csv(None, index=False, quoting=csv.QUOTE_ALL, **options)
    return text.encode()


def encode_large_csv(frame: pd.DataFrame) -> bytes:
    """As `encode_csv`, by Arrow's writer, for millions of cells. It quotes all text and rounds no float."""
    escaped = {
        str(name): frame[name].astype("category").cat.rename_categories(_escape_formula)
        for name in frame.select_dtypes(exclude="number")
    }
    content = io.BytesIO()
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame.assign(**escaped), preserve_index=False), content)
    return content.getvalue()


def read_csv(path: Path) -> pd.DataFrame:
    """Read what `write_csv` wrote. `split` is always text; `shots` holds integers or "all"."""
    try:
        frame = pd.read_csv(
            path,
            dtype=dict.fromkeys((*TEXT_COLUMNS, "shots"), str),
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.EmptyDataError:
        return pd.DataFrame()
    except ValueError as error:
        raise UserError(f"{path} is not a UTF-8 table of comma-separated values: {error}") from None
    for name in frame.columns:
        if name == "shots":
            frame[name] = _parse_shots(frame[name])
        elif pd.api.types.infer_dtype(frame[name]) == "string":
            frame[name] = frame[name].str.removeprefix("'")
    return frame.rename(columns=lambda name: name.removeprefix("'"))


def round_as_stored(value: float) -> float:
    """`value` at the precision of a CSV, so that reading a table and writing it again changes nothing."""
    return float(f"{value:.12g}")


def get_shots_sort_key(shots: int | str) -> float:
    """A sort key that puts "all" after every number."""
    return float("inf") if shots == "all" else float(shots)


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def _parse_shots(column: "pd.Series[Any]") -> "pd.Series[Any]":
    counts = {text: int(float(text)) for text in column.unique() if re.fullmatch(r"\d+(\.0)?", str(text))}
    shots = pd.Series([counts.get(cell, cell) for cell in column], index=column.index, dtype=object)
    return shots.infer_objects() if shots.notna().all() else shots
