"""FPD's Figure 5 and XQSA's Figure 1, plotted from measured results."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import pandas as pd
from matplotlib.lines import Line2D

from fsodbench.reports.formatting import INTERVAL_NOTE, NOT_RUN, format_score
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.glossary import describe_caveats
from fsodbench.reports.plots.axes import plot_means_by_category
from fsodbench.reports.plots.layout import create_figure
from fsodbench.reports.plots.rendering import PAGE_WIDTH_IN, RenderedFigure, render_figure
from fsodbench.reports.published import CITATIONS, list_deviations, load_published_values, match_paper_splits
from fsodbench.reports.study import StudyResults
from fsodbench.reports.style import MARKERS, assign_styles
from fsodbench.reports.tables.findings import describe_missing_runs
from fsodbench.reports.tables.papers import describe_reproduction_status, filter_by_dataset
from fsodbench.reports.tables.table import Row, Table

_XQSA_DATASETS = ("DOTA", "DIOR", "COCO", "VOC")  # In ascending order of object size.
_XQSA_METHODS = ("frw", "dana", "xqsa")


def build_fpd_figure5(study: StudyResults) -> tuple[list[Table], list[RenderedFigure]]:
    """Return novel AP50 against `queries_per_class` as a table and, if there are scores, a figure."""
    matches = (re.fullmatch(r"ffa\[queries_per_class=(\d+)\]", method) for method in study.methods)
    query_counts = dict(
        sorted(((match[0], int(match[1])) for match in matches if match), key=lambda item: item[1])
    )
    summary = select_rows(study.summary, group="novel", size="all", metric="ap50").dropna(subset="mean")
    summary = summary.loc[summary["method"].isin(query_counts)]
    summary = summary.assign(queries=summary["method"].map(query_counts))
    rows = [
        Row([str(count), *(format_score(study.get_score(method, setting)) for setting in study.settings)])
        for method, count in query_counts.items()
    ]
    rows = rows or [Row(["", *[NOT_RUN] * len(study.settings)])]
    title = "FPD Figure 5: novel AP50 against feature queries per class"
    setting_names = list(map(study.format_setting, study.settings))
    status = describe_reproduction_status(study, "fpd", "voc")
    notes = [
        status,
        INTERVAL_NOTE,
        "The paper plots its values without printing them.",
        *describe_missing_runs(study),
    ]
    table = Table("fpd_figure5", "paper", title, ["Queries", *setting_names], rows, summary, notes)
    if summary.empty:
        return [table], []

    # Each line is one setting of FFA, so all have FFA's colour and differ by marker.
    ffa_style = assign_styles(["ffa"])["ffa"]
    styles = {
        name: replace(ffa_style, name=name, marker=marker)
        for name, marker in zip(setting_names, cycle(MARKERS))
    }
    summary = summary.assign(
        method=[study.format_setting((row["split"], row["shots"])) for row in to_records(summary)]
    )
    details = ["not a reproduction"] * bool(list_deviations(study, "fpd", "voc"))
    footer = study.format_footer(*details, methods=query_counts)
    figure, (ax,) = create_figure([style.create_legend_handle() for style in styles.values()], footer)
    plot_means_by_category(summary, "queries", list(query_counts.values()), ax, styles, connect=True)
    ax.set(xlabel="Feature queries per class", ylabel="Novel AP50")
    return [table], [render_figure(figure, "fpd_figure5", "paper", f"{title}. {status}", {})]


def render_xqsa_figure1(studies: Sequence[StudyResults]) -> RenderedFigure:
    """Render base and novel AP50 at 10 shots on each dataset, in a published and a measured panel."""
    published = select_rows(load_published_values(), source="xqsa", table="1", size="all")
    published = published.assign(
        method=published["method"].str.lower(),
        group=published["classes"],
        mean=published["value"].astype(float) / 100,
    )
    measured = []
    notes = []
    for dataset in _XQSA_DATASETS:
        for study in filter_by_dataset(studies, dataset)[:1]:
            split = match_paper_splits(study, dataset.lower())["1"]
            rows = select_rows(study.summary, split=split, shots=10, size="all", metric="ap50")
            rows = rows.loc[rows["method"].isin(_XQSA_METHODS)].dropna(subset="mean")
            measured += to_records(rows.assign(dataset=dataset))
            notes.append(describe_reproduction_status(study, "xqsa", dataset.lower()))

    styles = assign_styles(_XQSA_METHODS)
    handles = [style.create_legend_handle() for style in styles.values()]
    handles += [
        Line2D([], [], color="0.3", marker="o", mfc=face_colour, ls="", label=group)
        for group, face_colour in (("Novel", "0.3"), ("Base", "w"))
    ]
    protocol = studies[0].info.protocol
    labels = [label for label in _XQSA_METHODS if label in studies[0].styles]
    footer = " ".join(
        [
            *studies[0].warnings,
            f"Measured: {protocol.recipe} recipe, not a reproduction. 10 shots.",
            *describe_caveats(studies[0], labels, is_brief=True),
        ]
    )
    figure, axes = create_figure(handles, footer, 1, 2, 2.1, PAGE_WIDTH_IN, sharey=True)
    panels = {
        "Published, episodic scoring": published,
        f"Measured, {protocol.scoring} scoring": pd.DataFrame(measured),
    }
    for (title, rows), ax in zip(panels.items(), axes, strict=True):
        rows = rows.reindex(columns=["method", "dataset", "group", "mean", "low", "high"])
        if len(rows):
            rows = rows.assign(too_few=rows["group"] == "base")  # Gives base classes hollow markers.
            plot_means_by_category(rows, "dataset", _XQSA_DATASETS, ax, styles)
        for index, dataset in enumerate(_XQSA_DATASETS):
            if dataset not in set(rows["dataset"]):
                ax.text(index, 50, NOT_RUN, ha="center", color="0.35")
        ax.set_xticks(range(len(_XQSA_DATASETS)), _XQSA_DATASETS)
        ax.set(title=title, xlim=(-0.5, 3.5), ylim=(0, 100), xlabel="From smaller to larger objects")
    axes[0].set_ylabel("AP50")
    caption = "After XQSA's Figure 1: the gap between base and novel classes on each dataset."
    return render_figure(figure, "xqsa_figure1", "paper", " ".join([caption, *notes, CITATIONS["xqsa"]]), {})
