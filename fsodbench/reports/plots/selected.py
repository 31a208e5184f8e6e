"""Figures of mean AP against shots, size or a swept setting, for a selection of methods."""

from fsodbench.errors import UserError
from fsodbench.reports.formatting import format_score_name, format_size_bin
from fsodbench.reports.frames import select_rows
from fsodbench.reports.plots.axes import plot_means_by_category
from fsodbench.reports.plots.labels import MEANS_CAPTION, format_figure_footer, select_styles
from fsodbench.reports.plots.layout import create_figure
from fsodbench.reports.plots.rendering import RenderedFigure, render_figure
from fsodbench.reports.selection import Selection
from fsodbench.reports.study import StudyResults
from fsodbench.reports.sweeps import remove_setting, resolve_setting, select_sweep


def render_selected_figure(study: StudyResults, selection: Selection, name: str = "") -> RenderedFigure:
    """Render a validated `selection`. Call it inside `use_paper_style`."""
    settings = selection.list_settings(study)
    if len({split for split, _ in settings}) > 1:
        raise UserError(f"A figure shows one split; set `splits` to one of {', '.join(study.splits)}.")
    if selection.layout != "shots" and len(settings) > 1:
        counts = ", ".join(str(shots) for _, shots in settings)
        raise UserError(f"A figure of layout {selection.layout!r} needs one value of `shots`: {counts}.")
    methods = selection.list_methods([study])
    split, first_shots = settings[0]
    filters = {"split": split, "group": selection.group, "metric": selection.metric}
    if selection.layout != "sizes":
        filters["size"] = selection.size
    summary = select_rows(study.summary, **filters).dropna(subset="mean")
    shot_counts = [shots for _, shots in settings]
    if selection.layout != "shots":
        filters["shots"] = str(first_shots)
    categories: list[str]
    if selection.layout == "shots":
        column, x_label, categories = "shots", "Shots of each class", list(map(str, shot_counts))
    elif selection.layout == "sizes":
        column, x_label, categories = "size", "Object size", study.sizes
    else:
        column, (x_label, categories) = "setting_value", resolve_setting(methods, selection.setting)
        values = {method: remove_setting(method, x_label)[1] for method in methods}
        methods = [method for method in methods if values[method] is not None]
    summary = summary.loc[summary["method"].isin(methods) & summary["shots"].isin(shot_counts)]
    if summary.empty:
        raise UserError(f"The selection has no scores in {study.name}.")
    drawn_methods = [method for method in methods if method in set(summary["method"])]
    details = [format_size_bin(selection.size)] * (selection.size != "all")
    details += ["hollow: too few objects"] * bool(summary["too_few"].any())
    footer = format_figure_footer(study, settings, drawn_methods, *details, selected_methods=methods)
    if selection.layout == "sweep":
        summary = summary.sort_values(
            "method", key=lambda labels: labels.map(values).map(categories.index), kind="stable"
        )
        styles = select_styles(study, summary, x_label)
        summary = select_sweep(summary, x_label)
    else:
        styles = select_styles(study, summary)
        styles = {method: styles[method] for method in drawn_methods}
    figure, (ax,) = create_figure([style.create_legend_handle() for style in styles.values()], footer)
    summary = summary.astype({column: str})
    plot_means_by_category(summary, column, categories, ax, styles, connect=selection.layout != "sizes")
    ax.set(xlabel=x_label, ylabel=format_score_name(selection.group, selection.metric))
    return render_figure(figure, name, "shots", MEANS_CAPTION, filters)
