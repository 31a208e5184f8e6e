"""Parse the labels of a grid's variants, such as `ffa[queries_per_class=5]`."""

import re
from collections.abc import Iterable

import pandas as pd

from fsodbench.errors import UserError, format_unknown_name

_LABEL_PATTERN = re.compile(r"(.+?)\[([\w.]+=.*)\]")


def parse_label(label: str) -> tuple[str, dict[str, str]]:
    """Return the label without its brackets, and the value of each setting in them."""
    if not (match := _LABEL_PATTERN.fullmatch(label)):
        return label, {}
    items = (item.partition("=") for item in re.split(r",(?=[\w.]+=)", match[2]))
    return match[1], {setting: value for setting, _, value in items}


def list_swept_settings(labels: Iterable[str]) -> dict[str, list[str]]:
    """Return the values of each setting that has several. Only numeric values are sorted."""
    values_by_setting: dict[str, dict[str, None]] = {}
    for label in labels:
        for setting, value in parse_label(label)[1].items():
            values_by_setting.setdefault(setting, {})[value] = None
    return {
        setting: _sort_values(list(values))
        for setting, values in values_by_setting.items()
        if len(values) > 1
    }


def _sort_values(values: list[str]) -> list[str]:
    try:
        return sorted(values, key=float)
    except ValueError:
        return values


def resolve_setting(labels: Iterable[str], setting: str | None) -> tuple[str, list[str]]:
    """Return `setting`, or the only swept setting if it is None, with its values."""
    if not (swept := list_swept_settings(labels)):
        raise UserError("No setting is swept: no method has a `grid` with several values.")
    if setting is None and len(swept) > 1:
        raise UserError(f"Several settings are swept; set `setting` to one of {', '.join(swept)}.")
    setting = setting or next(iter(swept))
    if setting not in swept:
        raise UserError(format_unknown_name("swept setting", setting, swept))
    return setting, swept[setting]


def remove_setting(label: str, setting: str) -> tuple[str, str | None]:
    """Return the label without `setting`, which names one line of a sweep, and the setting's value."""
    stem, settings = parse_label(label)
    value = settings.pop(setting, None)
    remaining = ",".join(f"{name}={text}" for name, text in settings.items())
    return f"{stem}[{remaining}]" if remaining else stem, value


def group_sweep_labels(labels: Iterable[str], setting: str) -> dict[str, list[str]]:
    """Return the labels that have `setting`, by the line of the sweep to which they belong."""
    labels_by_line: dict[str, list[str]] = {}
    for label in dict.fromkeys(labels):
        line, value = remove_setting(label, setting)
        if value is not None:
            labels_by_line.setdefault(line, []).append(label)
    return labels_by_line


def select_sweep(frame: pd.DataFrame, setting: str) -> pd.DataFrame:
    """Return the rows whose label has `setting`, with its value moved from `method` to `setting_value`."""
    pairs = [remove_setting(label, setting) for label in frame["method"]]
    parsed = pd.DataFrame(pairs, frame.index, ["method", "setting_value"])
    return frame.drop(columns="method").join(parsed).dropna(subset="setting_value")
