"""Format numbers and names for reports. AP is converted from a fraction to points here."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from fsodbench.analysis.summary import MIN_OBJECTS

Record = dict[str, Any]

NOT_RUN = "not run"
NO_OBJECTS = "no objects"
METRIC_NAMES = {"ap50": "AP50", "ap": "AP", "ap75": "AP75", "ar100": "AR100"}
OBJECT_COUNT_NOTE = f"A star marks a size bin with too few objects (under {MIN_OBJECTS}) to rely on."
FIXED_SHOTS_NOTE = "The shots are fixed, so seeds and intervals cover the variation of training only."
INTERVAL_NOTE = (
    "Mean over seeds ± half its 95% t-interval, or the interval's bounds where it is clipped at 0 or 100; "
    "one seed or equal scores give no interval."
)
DAGGER = "\N{DAGGER}"  # Follows the name of a method whose pre-training differs from the protocol's.
IMPORTED_SUFFIX = " (imported)"


def format_number(value: float, format_spec: str = ".1f") -> str:
    """Return "" for NaN. Negative values get U+2212, and negative zero loses its sign."""
    if pd.isna(value):
        return ""
    return format(value, f"{format_spec[:-3]}z{format_spec[-3:]}").replace("-", "\N{MINUS SIGN}")


def format_points(fraction: float, format_spec: str = ".1f") -> str:
    return format_number(100 * fraction, format_spec)


def has_interval(row: Record) -> bool:
    """Return whether `low` and `high` differ. Equal scores on all seeds do not estimate an uncertainty."""
    return not (math.isnan(row["high"]) or math.isclose(row["low"], row["high"]))


def format_score(row: Record | None) -> str:
    """Format a row of `summarise` as "55.1 ± 3.2", or as "96.0 [88.2, 100.0]" if its interval is clipped."""
    if row is None:
        return NOT_RUN
    if pd.isna(row["mean"]):
        return NO_OBJECTS
    margin = f" ± {format_points(row['high'] - row['mean'])}"
    if not has_interval(row):
        margin = ""
    elif row["low"] <= 0 or row["high"] >= 1:
        margin = f" [{format_points(row['low'])}, {format_points(row['high'])}]"
    return f"{format_points(row['mean'])}{margin}{'*' if row['too_few'] else ''}"


def format_difference(row: Record) -> str:
    """Format a paired difference, such as "+3.2 [+0.1, +6.3]"."""
    if pd.isna(row["difference"]):
        return "none"
    difference, low, high = (format_points(row[key], "+.1f") for key in ("difference", "low", "high"))
    return f"{difference} [{low}, {high}]" if low else difference


def format_count(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_shots(shots: int | str) -> str:
    return "all labels" if isinstance(shots, str) else format_count(shots, "shot")


def format_size_bin(size: str) -> str:
    """Return, for example, "small objects" or "objects of 16 to 32 px"."""
    return f"objects of {size} px" if size[-1].isdigit() else f"{size.replace('_', ' ')} objects"


def format_score_name(group: str, metric: str) -> str:
    """Return, for example, "Novel AP50" or "All-class AP"."""
    group_name = {"all": "All-class", "harmonic": "Harmonic mean of base and novel"}.get(group)
    return f"{group_name or format_heading(group)} {metric.upper()}"


def format_selection(filters: Mapping[str, str], method_names: Mapping[str, str]) -> str:
    """Return, for example, "FFA minus each baseline, 10 shots, novel classes, small objects"."""
    parts = []
    if method := filters.get("method"):
        parts.append(f"{method_names.get(method, method)} minus each baseline")
    if shots := filters.get("shots"):
        parts.append(format_shots(int(shots) if shots.isdigit() else shots))
    if group := filters.get("group"):
        parts.append("harmonic mean of base and novel" if group == "harmonic" else f"{group} classes")
    if size := filters.get("size"):
        parts.append("all sizes" if size == "all" else format_size_bin(size))
    return ", ".join(parts)


def format_list(items: Iterable[object]) -> str:
    """Return, for example, "a, b and c"."""
    *leading, last = map(str, items)
    return f"{', '.join(leading)} and {last}" if leading else last


def format_heading(key: str) -> str:
    """Convert a snake_case name to a heading."""
    return key.replace("_", " ").capitalize()


def format_error_type(error_type: str) -> str:
    """Return, for example, "Poor box" or "Wrong class (base)"."""
    return format_heading(re.sub(r"^wrong_class_(.+)", r"wrong_class (\1)", error_type))


def format_hardware(cost: Record) -> str:
    """Return the device, thread count and precision of a row of `cost.csv`."""
    threads = None if math.isnan(cost["threads"]) else format_count(cost["threads"], "thread")
    parts = [part for part in (cost["device"], threads, cost["precision"]) if pd.notna(part)]
    return ", ".join(parts) or "an unnamed device"
