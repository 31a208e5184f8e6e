"""A study's figures: the rows, panels, legend and caption of each."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from math import ceil

import pandas as pd
from matplotlib.figure import Figure

from fsodbench.reports.formatting import (
    format_count,
    format_hardware,
    format_heading,
    format_score_name,
    format_shots,
)
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.glossary import format_plot_footer
from fsodbench.reports.plots import axes as plots
from fsodbench.reports.plots.labels import MEANS_CAPTION, format_figure_footer, select_styles
from fsodbench.reports.plots.layout import create_figure, create_row_figure
from fsodbench.reports.plots.rendering import RenderedFigure, render_figure
from fsodbench.reports.plots.selected import render_selected_figure
from fsodbench.reports.selection import Selection
from fsodbench.reports.study import Setting, StudyResults
from fsodbench.reports.style import PlotStyles
from fsodbench.reports.sweeps import list_swept_settings
from fsodbench.reports.tables.scores import compute_mean_errors

_INDEPENDENT_AXES_NOTE = "each panel has its own axis"
_HEADLINE_FILTERS = {"group": "novel", "size": "all", "metric": "ap50"}
_MAX_CONNECTED_METHODS = 6  # A line plot of more methods is unreadable.


def render_study_figures(study: StudyResults) -> list[RenderedFigure]:
    """Render the figures for which there are stored results. Call it inside `use_paper_style`."""
    figures: list[RenderedFigure] = []
    for setting in study.headline_settings:
        figures += _render_ap_by_size(study, setting)
        figures += _render_sweeps(study, setting)
        figures += _render_gains(study, setting)
        figures += _render_ap_by_cost(study, setting)
        figures += _render_errors(study, setting)
        figures += _render_cross_level_attention(study, setting)
    for setting in study.main_settings:
        figures += _render_ap_by_shots(study, setting[0])
        figures += _render_learning_curves(study, setting)
    return figures


def _get_names(styles: PlotStyles) -> list[str]:
    return [style.name for style in styles.values()]


def _format_size_titles(study: StudyResults, summary: pd.DataFrame) -> dict[str, str]:
    """Return a panel title, with the object count, for each size bin that has objects."""
    bins = summary.dropna(subset="mean").groupby("size")[["objects", "too_few"]].max()
    by_size = dict(zip(bins.index, to_records(bins), strict=True))
    return {
        size: f"{format_heading(size)}\n{by_size[size]['objects']:,.0f}{'*' * bool(by_size[size]['too_few'])}"
        for size in study.sizes
        if size in by_size
    }


def _render_for_setting(
    figure: Figure,
    study: StudyResults,
    setting: Setting,
    stem: str,
    section: str,
    caption: str,
    **filters: str,
) -> RenderedFigure:
    split, shots = setting
    filters |= {"split": split, "shots": str(shots)}
    caption = f"With {study.format_setting(setting)}. {caption}"
    return render_figure(figure, study.get_file_name(stem, split, shots), section, caption, filters)


def _select_setting(frame: pd.DataFrame, setting: Setting, **column_values: object) -> pd.DataFrame:
    return select_rows(frame, split=setting[0], shots=setting[1], **column_values)


def _render_ap_by_size(study: StudyResults, setting: Setting) -> Iterator[RenderedFigure]:
    for group in study.groups:
        summary = _select_setting(study.summary, setting, group=group, metric="ap50")
        if not (titles := _format_size_titles(study, summary)):
            continue
        styles = select_styles(study, summary)
        has_starred_bin = any("*" in title for title in titles.values())
        heading = f"{format_score_name(group, 'ap50')} by size, with the number of objects"
        footer = format_figure_footer(
            study, [setting], styles, _INDEPENDENT_AXES_NOTE, *["* too few objects"] * has_starred_bin
        )
        figure, axes = create_row_figure(_get_names(styles), list(titles.values()), heading, footer)
        for size, ax in zip(titles, axes, strict=True):
            plots.plot_means_by_method(select_rows(summary, size=size), ax, styles)
        stem = f"ap50_by_size_{group}"
        yield _render_for_setting(
            figure, study, setting, stem, "accuracy", MEANS_CAPTION, group=group, metric="ap50"
        )


def _render_ap_by_shots(study: StudyResults, split: str) -> Iterator[RenderedFigure]:
    summary = select_rows(study.summary, split=split, **_HEADLINE_FILTERS).dropna(subset="mean")
    if summary.empty:
        return
    styles = select_styles(study, summary)
    name = study.get_file_name("ap50_by_shots", split)
    section = "shots" if len(study.shots) > 1 else "files"
    if len(styles) <= _MAX_CONNECTED_METHODS:
        selection = Selection(methods=study.methods, splits=[split])
        yield replace(render_selected_figure(study, selection, name), section=section)
        return
    settings = [(split, shots) for shots in study.shots]
    footer = format_figure_footer(study, settings, styles, _INDEPENDENT_AXES_NOTE)
    titles = list(map(format_shots, study.shots))
    figure, axes = create_row_figure(_get_names(styles), titles, "Novel AP50", footer)
    for shots, ax in zip(study.shots, axes, strict=True):
        plots.plot_means_by_method(select_rows(summary, shots=shots), ax, styles)
    yield render_figure(figure, name, section, MEANS_CAPTION, {"split": split} | _HEADLINE_FILTERS)


def _render_sweeps(study: StudyResults, setting: Setting) -> Iterator[RenderedFigure]:
    split, shots = setting
    summary = _select_setting(study.summary, setting, **_HEADLINE_FILTERS).dropna(subset="mean")
    for name in list_swept_settings(summary["method"]):
        selection = Selection(
            methods=study.methods, layout="sweep", setting=name, splits=[split], shots=[shots]
        )
        stem = "ap50_by_setting_" + re.sub(r"\W", "_", name, flags=re.ASCII)
        yield render_selected_figure(study, selection, study.get_file_name(stem, split, shots))


def _render_gains(study: StudyResults, setting: Setting) -> Iterator[RenderedFigure]:
    paired = _select_setting(study.paired_differences, setting, group="novel", metric="ap50")
    paired = paired.dropna(subset="difference")
    titles = _format_size_titles(study, _select_setting(study.summary, setting, group="novel", metric="ap50"))
    if paired.empty or not titles:
        return
    baseline = next(method for method in study.styles if method in set(paired["baseline"]))
    paired = select_rows(paired, baseline=baseline)
    styles = select_styles(study, paired)
    baseline_name = select_styles(study, paired.assign(method=baseline))[baseline].name
    heading = f"Points of novel AP50 over {baseline_name}"
    footer = format_figure_footer(
        study, [setting], [baseline, *styles], _INDEPENDENT_AXES_NOTE, "hollow is unresolved"
    )
    figure, axes = create_row_figure(_get_names(styles), list(titles.values()), heading, footer)
    for size, ax in zip(titles, axes, strict=True):
        plots.plot_gains(select_rows(paired, size=size), ax, styles)
    caption = "Paired differences on the methods' common seeds, with 95% intervals."
    yield _render_for_setting(figure, study, setting, "paired_gains", "files", caption)


def _render_ap_by_cost(study: StudyResults, setting: Setting) -> Iterator[RenderedFigure]:
    summary = _select_setting(study.summary, setting, **_HEADLINE_FILTERS)
    costs = study.get_costs(setting).drop(columns=["split", "shots"])
    if costs.empty:
        return
    rows = summary.dropna(subset="mean").merge(costs, on="method")
    devices = set(map(format_hardware, to_records(rows.dropna(subset="fps"))))
    # Timings from different hardware are not comparable on one axis.
    labels = {"gmacs": "GMACs an image"} | ({"fps": "Images a second"} if len(devices) == 1 else {})
    labels = {column: label for column, label in labels.items() if rows[column].notna().any()}
    if not labels:
        return
    details = []
    if "fps" in labels:
        details.append(f"timed on {min(devices)}")
        if untimed_count := rows["fps"].isna().sum():
            details.append(f"{format_count(untimed_count, 'method')} not timed")
    footer = format_figure_footer(study, [setting], rows["method"], *details)
    handles = [style.create_legend_handle() for style in select_styles(study, rows).values()]
    figure, axes = create_figure(handles, footer, 1, len(labels), sharey=True)
    for (column, label), ax in zip(labels.items(), axes, strict=True):
        plots.plot_means_by_cost(rows, column, ax, study.styles).set_xlabel(label)
    axes[0].set_ylabel("Novel AP50")
    yield _render_for_setting(
        figure, study, setting, "ap50_by_cost", "cost", MEANS_CAPTION, **_HEADLINE_FILTERS
    )


def _render_errors(study: StudyResults, setting: Setting) -> Iterator[RenderedFigure]:
    split, shots = setting
    errors = select_rows(compute_mean_errors(study, split), shots=shots, group="novel", size="all")
    if errors.empty:
        return
    styles = select_styles(study, errors.assign(split=split))
    footer = format_figure_footer(study, [setting], styles)
    figure, (ax,) = create_figure([], footer, height_in=1.1 + 0.14 * len(styles))
    figure.suptitle("Points of novel AP50 lost", fontsize=7.5)
    plots.plot_errors(errors, ax, styles)
    caption = "Means over seeds, for objects of all sizes."
    yield _render_for_setting(figure, study, setting, "errors", "errors", caption, group="novel", size="all")


def _render_learning_curves(study: StudyResults, setting: Setting) -> Iterator[RenderedFigure]:
    """A method without training has no row, and a stage without curves has no panel."""
    split, shots = setting
    curves = select_rows(study.get_table("curves"), split=split).dropna(subset=["step", "loss"])
    stages = {
        "Base training": select_rows(curves, stage="base"),
        f"Fine-tuning, {format_shots(shots)}": select_rows(curves, stage="finetune", shots=shots),
    }
    stages = {title: rows for title, rows in stages.items() if len(rows)}
    if not stages:
        return
    trained_methods = {method for rows in stages.values() for method in rows["method"]}
    styles = {method: style for method, style in study.styles.items() if method in trained_methods}
    heading = "Training loss, and its change in the last quarter"
    footer = format_plot_footer(study, styles, "each curve spans its own range, with its first tenth cut off")
    figure, axes = create_row_figure(_get_names(styles), list(stages), heading, footer, 0.26)
    for rows, ax in zip(stages.values(), axes, strict=True):
        plots.plot_learning_curves(rows, ax, styles)
    caption = (
        "Means over seeds. Each percentage is the change in mean loss from the third quarter of the steps to "
        "the last. A loss that still decreases indicates an undertrained model; a constant one may only "
        "reflect a decayed learning rate."
    )
    filters = {"split": split, "shots": str(shots)}
    yield render_figure(figure, study.get_file_name("learning", split), "training", caption, filters)


def _render_cross_level_attention(study: StudyResults, setting: Setting) -> Iterator[RenderedFigure]:
    fractions = _select_setting(study.get_table("level_draw"), setting)
    fractions = fractions.dropna(subset=["query_stride", "support_stride", "share"])
    if not (methods := list(fractions["method"].unique())):
        return
    column_count = min(len(methods), 2 if len(methods) <= 4 else 3)
    row_count = ceil(len(methods) / column_count)
    height_in = 0.4 + 3 / max(2, column_count) * row_count
    footer = format_plot_footer(study, methods, study.format_setting(setting))
    figure, axes = create_figure([], footer, row_count, column_count, height_in)
    for method, ax in zip(methods, axes, strict=False):
        name = textwrap.fill(study.styles[method].name, 48 // column_count)
        plots.plot_cross_level_attention(fractions, method, ax).set_title(name, fontsize=7)
    figure.suptitle(
        "Percent of attention from query stride (rows)\nto support stride (columns)", fontsize=7.5
    )
    for ax in axes[len(methods) :]:
        ax.remove()
    caption = "Percent of each query level's attention on each support level; means over seeds."
    yield _render_for_setting(figure, study, setting, "level_draw", "maps", caption)
