"""The data of the figures that the page draws for the current menu selection, with `plots.js`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fsodbench.reports.formatting import (
    METRIC_NAMES,
    Record,
    format_error_type,
    format_heading,
    format_selection,
    format_shots,
    has_interval,
)
from fsodbench.reports.frames import to_records
from fsodbench.reports.glossary import format_plot_footer
from fsodbench.reports.html.views import compute_ticks
from fsodbench.reports.study import StudyResults
from fsodbench.reports.style import PlotStyles
from fsodbench.reports.sweeps import list_swept_settings, select_sweep
from fsodbench.reports.tables.scores import compute_mean_errors

_MEANS_NOTE = "Means over seeds with 95% intervals; hollow if the size bin has too few objects."
_SCORE_MENUS = ("split", "shots", "group", "size", "metric")


@dataclass(frozen=True)
class LivePlot:
    name: str
    section: str
    filters: dict[str, str]
    data: dict[str, Any]  # The argument of `drawPlot`, except for the selected view.


def build_live_plots(study: StudyResults) -> list[LivePlot]:
    plots = [
        build_size_plot(study),
        *_build_shots_plots(study),
        *_build_sweep_plots(study),
        _build_gain_plot(study),
        _build_cost_plot(study),
        _build_error_plot(study),
    ]
    return [plot for plot in plots if plot.data["views"]]


def build_size_plot(study: StudyResults) -> LivePlot:
    return _build_plot(
        study,
        "ap_by_size",
        "accuracy",
        "{metric} by object size",
        _MEANS_NOTE,
        _sort_by_size(study, to_records(study.summary)),
        ("split", "shots", "group", "metric"),
        lambda row: f"{format_heading(row['size'])}, n = {row['objects']:,.0f}",
    )


def _sort_by_size(study: StudyResults, records: list[Record]) -> list[Record]:
    indices = {size: index for index, size in enumerate(study.sizes)}
    return sorted(records, key=lambda row: indices.get(row["size"], len(indices)))


def _build_shots_plots(study: StudyResults) -> Iterator[LivePlot]:
    if len(study.shots) > 1:
        yield _build_plot(
            study,
            "ap_by_shots",
            "shots",
            "{metric} by shots",
            _MEANS_NOTE,
            sorted(to_records(study.summary), key=lambda row: study.shots.index(row["shots"])),
            ("split", "group", "size", "metric"),
            lambda row: format_shots(row["shots"]),
        )


def _build_sweep_plots(study: StudyResults) -> Iterator[LivePlot]:
    for setting, values in list_swept_settings(study.methods).items():
        summary = select_sweep(study.summary, setting)
        records = [row | {"x": values.index(row["setting_value"])} for row in to_records(summary)]
        yield _build_plot(
            study,
            "ap_by_setting",
            "shots",
            f"{{metric}} against {setting}",
            _MEANS_NOTE,
            sorted(records, key=lambda row: row["x"]),
            _SCORE_MENUS,
            styles=study.assign_sweep_styles(study.methods, setting),
            x_axis={"label": setting, "categories": values},
        )


def _build_gain_plot(study: StudyResults) -> LivePlot:
    records = [
        row | {"mean": row["difference"], "too_few": row["verdict"] not in ("better", "worse")}
        for row in to_records(study.paired_differences)
    ]
    return _build_plot(
        study,
        "paired_gains",
        "gains",
        "Paired differences in {metric} by size",
        "Points with 95% intervals; hollow unless the verdict is better or worse.",
        _sort_by_size(study, records),
        ("method", "split", "shots", "group", "metric"),
        lambda row: format_heading(row["size"]),
        series_column="baseline",
    )


def _build_cost_plot(study: StudyResults) -> LivePlot:
    gmacs = {
        (setting, row["method"]): row["gmacs"]
        for setting in study.settings
        for row in to_records(study.get_costs(setting).dropna(subset="gmacs"))
    }
    records = [
        row | {"x": round(gmacs[key], 2)}
        for row in to_records(study.summary)
        if (key := ((row["split"], row["shots"]), row["method"])) in gmacs
    ]
    x_axis = {"label": "GMACs for one image", "ticks": compute_ticks(row["x"] / 100 for row in records)}
    return _build_plot(
        study,
        "ap_by_cost",
        "cost",
        "{metric} against cost",
        _MEANS_NOTE,
        records,
        _SCORE_MENUS,
        x_axis=x_axis,
    )


def _build_error_plot(study: StudyResults) -> LivePlot:
    records = [
        row | {"split": split, "mean": row["ap50_lost"], "low": math.nan, "high": math.nan, "too_few": False}
        for split in study.splits
        for row in to_records(compute_mean_errors(study, split))
    ]
    return _build_plot(
        study,
        "errors",
        "errors",
        "Points of AP50 lost to each error type",
        "Means over seeds.",
        records,
        ("split", "shots", "group", "size"),
        lambda row: format_error_type(row["error"]),
    )


def _build_plot(
    study: StudyResults,
    name: str,
    section: str,
    title: str,
    note: str,
    records: Sequence[Record],
    menus: Sequence[str],
    get_panel_title: Callable[[Record], str] = lambda row: "",
    *,
    series_column: str = "method",
    styles: PlotStyles | None = None,
    x_axis: dict[str, Any] | None = None,
) -> LivePlot:
    """Group `records` into a view per selection of `menus`. With `x_axis`, each record has an `x`."""
    styles = styles or study.styles
    series_indices = {method: index for index, method in enumerate(styles)}
    records = [row for row in records if not math.isnan(row["mean"]) and row[series_column] in styles]
    rows_by_selection: dict[tuple[str, ...], list[Record]] = {}
    for row in records:
        rows_by_selection.setdefault(tuple(str(row[key]) for key in menus), []).append(row)
    method_names = {method: style.name for method, style in study.styles.items()}
    views = []
    for values, rows in rows_by_selection.items():
        filters = dict(zip(menus, values, strict=True))
        panels: dict[str, list[list[float | None]]] = {}
        for row in rows:
            bounds = [round(100 * row[key], 1) if has_interval(row) else None for key in ("low", "high")]
            point = [
                series_indices[row[series_column]],
                round(100 * row["mean"], 1),
                *bounds,
                int(row["too_few"]),
                *[row.get("x")] * bool(x_axis),
            ]
            panels.setdefault(get_panel_title(row), []).append(point)
        heading = title.format(metric=METRIC_NAMES.get(filters.get("metric", ""), filters.get("metric")))
        split_clause = f"split {filters['split']}, " * (len(study.splits) > 1)
        views.append(
            {
                "filters": filters,
                "title": f"{heading} ({split_clause}{format_selection(filters, method_names)})",
                "ticks": compute_ticks(row[key] for row in rows for key in ("mean", "low", "high")),
                "panels": list(panels.items()),
            }
        )
    details = ["some runs are missing"] * bool(study.missing_seeds)
    data = {
        "series": [
            {"name": style.name, "colour": style.colour, "outline": style.format_svg_points(8)}
            for style in styles.values()
        ],
        "views": views,
        "xAxis": x_axis,
        "note": f"{note} {format_plot_footer(study, study.methods, *details)}",
    }
    return LivePlot(name, section, {}, data)
