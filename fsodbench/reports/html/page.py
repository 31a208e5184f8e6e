"""Render the HTML page: one self-contained file with every view, and a script that switches between them."""

import json
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fsodbench.analysis.storage.csv_tables import get_shots_sort_key
from fsodbench.reports.discovery import Overview
from fsodbench.reports.formatting import (
    METRIC_NAMES,
    NO_OBJECTS,
    NOT_RUN,
    format_heading,
    format_list,
    format_number,
)
from fsodbench.reports.html.links import add_claim_links
from fsodbench.reports.html.live_plots import LivePlot
from fsodbench.reports.html.views import ViewBuilder
from fsodbench.reports.plots.rendering import RenderedFigure
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.findings import build_findings, describe_best_method, describe_missing_runs
from fsodbench.reports.tables.outdated import describe_outdated_runs
from fsodbench.reports.tables.suite import get_suite_name
from fsodbench.reports.tables.table import Table

_SECTION_TITLES = {
    "leaderboard": "Leaderboard",
    "accuracy": "AP by size",
    "maps": "Heatmaps",
    "findings": "Findings",
    "shots": "AP by shots and settings",
    "gains": "Paired gains",
    "cost": "Cost",
    "errors": "Errors",
    "paper": "Comparison with published results",
    "studies": "Studies",
    "claims": "Claims",
    "training": "Learning curves",
    "classes": "Classes",
}

Filters = dict[str, str]  # The value that each of these menus must have for an element to be visible.


@dataclass(frozen=True)
class PageContent:
    """The items on a page. `charts` and `plots` exist only there; the others are also written as files."""

    tables: list[Table]
    figures: Sequence[RenderedFigure] = ()
    charts: list[Table] = field(default_factory=list)
    heatmaps: Sequence[RenderedFigure] = ()  # Figures that contain the dataset's images.
    plots: Sequence[LivePlot] = ()  # These replace the embedded `figures` of their section.


def render_study_page(study: StudyResults, content: PageContent, root: str = "", *, has_parent: bool) -> str:
    """Return a study's page. `root` is the relative path from the page to the results directory.

    With `has_parent`, the page links to the overview in the parent directory.
    """
    info = study.info
    has_test_set = bool(info.protocol.test_count)
    protocol = {"Dataset": info.dataset, "Seeds": format_list(info.seeds or ["none"])}
    protocol |= _flatten_mapping(info.protocol.to_json())
    protocol |= {f"Pretraining of {method}": models for method, models in info.pretraining.items()}
    protocol |= {
        f"Split {name}, {group}": ", ".join(class_names)
        for name, groups in info.splits.items()
        for group, class_names in groups.items()
    }
    menus = _build_menus(study) if len(study.summary) or len(study.outdated_runs) else {}
    selection = _get_default_selection(study)
    paired_methods = set(study.paired_differences.dropna(subset="difference")["method"])
    if menus and paired_methods:
        menus["method"] = {
            method: style.name for method, style in study.styles.items() if method in paired_methods
        }
        selection["method"] = _find_leading_method(study, list(menus["method"]))
    return _render_template(
        replace(content, tables=[add_claim_links(table, is_overview=False) for table in content.tables]),
        menus,
        selection,
        title=info.title or info.name,
        subtitle=_format_subtitle(study),
        warnings=[*study.warnings, *describe_outdated_runs(study)],
        answers=list(_list_answers(study)),
        notes=[({}, note) for note in info.notes],
        findings=build_findings(study) if has_test_set else None,
        missing_runs=describe_missing_runs(study),
        metadata={
            "Protocol": protocol if has_test_set else {"Recipe": info.protocol.recipe},
            "Environment": _flatten_mapping(info.environment),
        },
        root=root,
        has_parent=has_parent,
    )


def render_overview_page(overview: Overview, content: PageContent, *, has_parent: bool) -> str:
    """Return the index page: the results of the selected study, then every study's findings and verdicts."""
    summaries = [
        {
            "name": study.name,
            "title": study.info.title or study.info.name,
            "subtitle": _format_subtitle(study),
            "findings": [
                *describe_outdated_runs(study),
                *(f"{heading}: {sentences[0]}" for heading, sentences in build_findings(study).items()),
            ],
            "missing_runs": describe_missing_runs(study),
        }
        for study in overview.studies
    ]
    scored_studies = {study.name: study for study in overview.studies if len(study.summary)}
    menus = {"study": {name: name for name in scored_studies}} if scored_studies else {}
    heatmap_studies = [figure.filters["heatmaps"] for figure in content.heatmaps]
    study_configs: dict[str, dict[str, Any]] = {}
    for name, study in scored_studies.items():
        study_menus = _build_menus(study)
        for key, options in study_menus.items():
            menus[key] = menus.get(key, {}) | options
        study_configs[name] = {
            "defaults": {"study": name} | _get_default_selection(study),
            "options": {key: list(options) for key, options in study_menus.items()},
            "filters": {  # Those that have no menu.
                # A study without heatmaps on this page shows those of the first study that has some.
                "heatmaps": name if name in heatmap_studies else next(iter(heatmap_studies), ""),
                "suite": get_suite_name(study),
            },
        }
    if menus:
        menus["shots"] = {count: count for count in sorted(menus["shots"], key=get_shots_sort_key)}
    selection: Filters = next(
        (config["defaults"] | config["filters"] for config in study_configs.values()), {}
    )
    return _render_template(
        replace(content, tables=[add_claim_links(table, is_overview=True) for table in content.tables]),
        menus,
        selection,
        study_configs,
        title=overview.title,
        subtitle="Protocols differ between studies, so the scores of two studies cannot be ranked together.",
        studies=summaries,
        answers=[
            (filters | {"study": name}, sentence)
            for name, study in scored_studies.items()
            for filters, sentence in _list_answers(study)
        ],
        notes=[
            ({"study": name}, note)
            for name, study in scored_studies.items()
            for note in (*study.warnings, *study.info.notes)
        ],
        has_parent=has_parent,
    )


def _list_answers(study: StudyResults) -> Iterator[tuple[Filters, str]]:
    """Yield the finding that heads the leaderboard, for each selection that has one."""
    for split, shots in study.headline_settings:
        for size in study.sizes:
            filters = {"split": split, "shots": str(shots), "group": "novel", "size": size, "metric": "ap50"}
            yield from ((filters, sentence) for sentence in describe_best_method(study, (split, shots), size))


def _find_leading_method(study: StudyResults, methods: Sequence[str]) -> str:
    """Return the method with the highest novel AP50 at the default selection, or else the first."""
    scores = [
        score
        for setting in study.main_settings[:1]
        for method in methods
        if method not in study.info.repeats and (score := study.get_score(method, setting))
    ]
    return str(max(scores, key=lambda score: score["mean"])["method"]) if scores else methods[0]


def _format_subtitle(study: StudyResults) -> str:
    protocol = study.info.protocol
    models = "no pre-training" if protocol.pretraining == "none" else f"pre-training: {protocol.pretraining}"
    return study.format_footer(models) if protocol.test_count else study.format_footer()


def _build_menus(study: StudyResults) -> dict[str, dict[str, str]]:
    """Return each menu's options, as labels by value."""
    return {
        "split": {name: name for name in study.splits},
        "shots": {str(count): str(count) for count in study.shots},
        "group": {group: group for group in study.groups},
        "size": {size: size.replace("_", " ") for size in study.sizes},
        "metric": {metric: METRIC_NAMES[metric] for metric in study.metrics},
    }


def _get_default_selection(study: StudyResults) -> dict[str, str]:
    selection = {key: next(iter(options), "") for key, options in _build_menus(study).items()}
    for split, shots in study.main_settings[:1]:
        selection |= {"split": split, "shots": str(shots)}
    return selection


def _get_cell_class(cell: str) -> str:
    if cell.partition(" (")[0] in ("better", "worse", "supported", "contradicted"):
        return "resolved"
    return "faint" if cell in (NOT_RUN, NO_OBJECTS, "unresolved") or cell.endswith("*") else ""


def _render_template(
    content: PageContent,
    menus: dict[str, dict[str, str]],
    selection: Filters,
    study_configs: dict[str, dict[str, Any]] | None = None,
    **variables: Any,
) -> str:
    directory = Path(__file__).parent
    environment = Environment(
        loader=FileSystemLoader(directory),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "to_base64": lambda data: b64encode(data).decode(),
        "format_number": format_number,
    }
    environment.globals |= {
        "read_asset": lambda name: (directory / name).read_text(encoding="utf-8"),
        "matches_selection": lambda filters: all(
            selection.get(key, value) == value for key, value in filters.items()
        ),
        "get_cell_class": _get_cell_class,
        "table_formats": ("csv", "md", "tex"),
    }
    defaults: dict[str, Any] = dict.fromkeys(("warnings", "missing_runs", "studies"), ())
    variables = defaults | {"findings": None, "metadata": {}, "root": ""} | variables
    items: list[Table | RenderedFigure | LivePlot] = [
        *content.charts,
        *content.tables,
        *content.figures,
        *content.heatmaps,
        *content.plots,
    ]
    used_sections = {item.section for item in items}
    used_sections.update(
        ["findings"] * (variables["findings"] is not None), ["studies"] * bool(variables["studies"])
    )
    builder = ViewBuilder(menus.get("method", {}))
    views = {
        table: builder.build_views(table, has_files=table in content.tables)
        for table in (*content.charts, *content.tables)
        if table.section in _SECTION_TITLES
    }
    return environment.get_template("page.html").render(
        variables,
        content=content,
        sections={key: title for key, title in _SECTION_TITLES.items() if key in used_sections},
        menus=menus,
        selection=selection,
        views=views,
        config={
            "defaults": selection,
            "studies": study_configs or {},
            "plots": [{"name": plot.name, "filters": plot.filters} | plot.data for plot in content.plots],
            "downloads": builder.encode_downloads(),
        },
    )


def _flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flattened: dict[str, str] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            flattened |= _flatten_mapping(value, f"{prefix}{key} ")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            flattened[format_heading(prefix + key)] = text
    return flattened
