"""Write a report's tables, figures and page. The only input is a results directory."""

import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from fsodbench.analysis.storage.csv_tables import encode_csv
from fsodbench.analysis.storage.results import find_results
from fsodbench.errors import UserError, format_unknown_name
from fsodbench.reports.discovery import Overview, find_overview, load_overview
from fsodbench.reports.files import has_report_page, write_report_files
from fsodbench.reports.html.live_plots import build_live_plots, build_size_plot
from fsodbench.reports.html.page import PageContent, render_overview_page, render_study_page
from fsodbench.reports.plots.figures import render_study_figures
from fsodbench.reports.plots.heatmaps import render_heatmap_figures
from fsodbench.reports.plots.paper_figures import build_fpd_figure5, render_xqsa_figure1
from fsodbench.reports.plots.rendering import RenderedFigure, use_paper_style
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.annotations import annotate_table
from fsodbench.reports.tables.gains import build_gain_charts
from fsodbench.reports.tables.leaderboard import build_leaderboard_charts, build_leaderboard_files
from fsodbench.reports.tables.papers import LAYOUTS, build_paper_table
from fsodbench.reports.tables.protocols import build_protocol_overview, build_protocol_tables
from fsodbench.reports.tables.scores import (
    build_accuracy_table,
    build_class_charts,
    build_ranking_charts,
    build_study_tables,
)
from fsodbench.reports.tables.suite import build_suite_tables
from fsodbench.reports.tables.table import Table, format_latex_label, to_latex, to_markdown
from fsodbench.reports.tables.verdicts import build_verdict_tables

_MULTI_DATASET_TABLES = ("xqsa:1", "xqsa:figure1")


def write_report(study_or_dir: str | Path) -> Path:
    """Write `tables/`, `figures/` and `index.html` into a results directory, and return the page's path.

    Given a directory of results directories, write the report of each, and an overview page with their
    leaderboards and the verdicts on the papers' claims. The output is deterministic.
    """
    overview = find_overview(study_or_dir)
    directory = overview.directory if overview else find_results(study_or_dir).directory
    parent = directory.resolve().parent
    has_parent = has_report_page(parent) and not (parent / "study.json").exists()
    if overview:
        _write_overview(overview, has_parent=has_parent)
    else:
        _write_study_report(StudyResults(directory.resolve()), has_parent=has_parent)
    return directory / "index.html"


def _write_overview(overview: Overview, *, has_parent: bool) -> dict[Path, list[RenderedFigure]]:
    """Write the reports of the studies and suites, then the overview. Return each study's heatmaps."""
    root = overview.directory.resolve()
    heatmaps: dict[Path, list[RenderedFigure]] = {}
    for study in overview.studies:
        if study.directory.parent == root:
            heatmaps[study.directory] = _write_study_report(study, has_parent=True)
        elif study.directory not in heatmaps:
            heatmaps |= _write_overview(load_overview(study.directory.parent), has_parent=True)
    content = _build_overview_content(overview, heatmaps)
    _write_content(
        root, content, {"index.html": render_overview_page(overview, content, has_parent=has_parent)}
    )
    return heatmaps


def _build_overview_content(overview: Overview, heatmaps: dict[Path, list[RenderedFigure]]) -> PageContent:
    studies = overview.studies
    charts = []
    plots = []
    figures = []
    for study in studies:
        size_tables = (build_accuracy_table(study, *key) for key in product(study.splits, study.metrics))
        study_charts = [*build_ranking_charts(study), *(table for table in size_tables if len(table.data))]
        filters = {"study": study.name}
        charts += [
            replace(chart, filters=chart.filters | filters) for chart in _finish_tables(study_charts, [study])
        ]
        plots += [replace(build_size_plot(study), filters=filters)] * bool(len(study.summary))
        if heatmaps[study.directory] and not _is_page_tracked_without_heatmaps(overview.directory, study):
            figure = heatmaps[study.directory][0]
            caption = " ".join([f"From the study {study.name}.", figure.caption, *study.warnings])
            figures.append(replace(figure, files={}, caption=caption, filters={"heatmaps": study.name}))
    tables = [*filter(None, [build_protocol_overview(studies)]), *build_verdict_tables(studies)]
    tables = _finish_tables([*build_suite_tables(studies), *tables], studies)
    if len(featured := [study for study in overview.featured_studies if len(study.summary)]) > 1:
        leaderboards = build_leaderboard_charts(featured, "leaderboard", "in the featured studies")
        charts += _finish_tables(leaderboards, featured)
        tables += _finish_tables(build_leaderboard_files(featured), featured)
    return PageContent(tables, charts=charts, heatmaps=figures, plots=plots)


def _write_study_report(study: StudyResults, *, has_parent: bool) -> list[RenderedFigure]:
    """Write the report, and return its heatmaps."""
    with use_paper_style():
        tables, figures = _build_paper_comparison(study)
        figures += render_study_figures(study)
        heatmaps = render_heatmap_figures(study)
    tables += [*build_study_tables(study), *build_leaderboard_files([study])]
    if len(verdict_tables := build_verdict_tables([study])) > 1:  # The first is there even without evidence.
        tables += verdict_tables
    charts = [*build_ranking_charts(study), *build_gain_charts(study), *build_class_charts(study)]
    if len(study.settings) > 1:
        charts += build_leaderboard_charts([study], "shots", "by shots")
    content = PageContent(
        _finish_tables(tables, [study]),
        figures,
        _finish_tables(charts, [study]),
        heatmaps,
        build_live_plots(study),
    )
    render_page = partial(render_study_page, study, has_parent=has_parent)
    if heatmaps and _is_page_tracked_without_heatmaps(study.directory, study):
        # `index.html` can be committed, so it must not embed the dataset's images.
        pages = {"heatmaps/index.html": render_page(content, "../")}
        pages["index.html"] = render_page(replace(content, heatmaps=()))
    else:
        pages = {"index.html": render_page(content)}
    _write_content(study.directory, content, pages)
    return heatmaps


def _finish_tables(tables: Iterable[Table], studies: Sequence[StudyResults]) -> list[Table]:
    """Add caveats and definitions and, for one study, its pre-training columns and its name in the label."""
    finished = [annotate_table(table, studies) for table in tables]
    if len(studies) > 1:
        return finished
    return [
        replace(
            _add_pretraining_columns(studies[0], table),
            label=format_latex_label(studies[0].info.name, table.name),
        )
        for table in finished
    ]


def _add_pretraining_columns(study: StudyResults, table: Table) -> Table:
    """Record differences in pre-training as columns, because a CSV file has no footnotes."""
    if not study.info.pretraining or table.section == "paper" or "pretraining" in table.data:
        return table
    column_names = {"method": "pretraining", "baseline": "baseline_pretraining"}
    columns = {
        name: table.data[key].map(study.info.get_pretraining)
        for key, name in column_names.items()
        if key in table.data
    }
    return replace(table, data=table.data.assign(**columns))


def _build_paper_comparison(study: StudyResults) -> tuple[list[Table], list[RenderedFigure]]:
    key = study.info.paper_table
    if key is None:
        return build_protocol_tables(study), []
    if key == "fpd:figure5":
        return build_fpd_figure5(study)
    if key in _MULTI_DATASET_TABLES:
        siblings = (StudyResults(path.parent) for path in sorted(study.directory.parent.glob("*/study.json")))
        studies = [study, *(sibling for sibling in siblings if _is_compatible_sibling(study, sibling))]
        return [build_paper_table("xqsa:1", studies)], [render_xqsa_figure1(studies)]
    if key not in LAYOUTS:
        valid_keys = [*LAYOUTS, "fpd:figure5", "xqsa:figure1"]
        raise UserError(
            f"{study.directory / 'study.json'}: {format_unknown_name('paper_table', key, valid_keys)}"
        )
    return [build_paper_table(key, [study])], []


def _is_compatible_sibling(study: StudyResults, sibling: StudyResults) -> bool:
    """Return whether `sibling` is part of the same table, with equal recipe, pre-training and warnings."""
    expected, actual = (
        (results.info.protocol.recipe, results.info.protocol.pretraining, results.warnings)
        for results in (study, sibling)
    )
    is_same_table = sibling.info.paper_table in _MULTI_DATASET_TABLES
    return sibling.directory != study.directory and is_same_table and actual == expected


def _is_page_tracked_without_heatmaps(page_directory: Path, study: StudyResults) -> bool:
    """Return whether git ignores the study's `heatmaps/` but not `index.html` in `page_directory`."""
    if not shutil.which("git"):
        return False

    def is_ignored(directory: Path, name: str) -> bool:
        command = ["git", "check-ignore", "--quiet", name]
        return subprocess.run(command, cwd=directory, capture_output=True, check=False).returncode == 0

    return is_ignored(study.directory, "heatmaps/maps.csv") and not is_ignored(page_directory, "index.html")


def _write_content(directory: Path, content: PageContent, pages: dict[str, str]) -> None:
    files = {}
    for table in content.tables:
        files[f"tables/{table.name}.csv"] = encode_csv(table.data)
        files[f"tables/{table.name}.md"] = to_markdown(table).encode()
        files[f"tables/{table.name}.tex"] = to_latex(table).encode()
    for subdirectory, figures in (("figures", content.figures), ("heatmaps/figures", content.heatmaps)):
        for figure in figures:
            files |= {f"{subdirectory}/{figure.name}.{suffix}": data for suffix, data in figure.files.items()}
    write_report_files(directory, files, pages)
