"""Commands that turn stored results into tables and figures."""

__lazy_modules__ = [
    "fsodbench.reports.build",
    "fsodbench.reports.discovery",
    "fsodbench.reports.export",
    "fsodbench.reports.selection",
    "fsodbench.reports.study",
    "fsodbench.reports.tables.findings",
    "fsodbench.reports.tables.outdated",
    "fsodbench.reports.tables.table",
]

from pathlib import Path
from typing import Annotated, Any

import typer

from fsodbench.cli.options import Overwrite, split_items
from fsodbench.cli.output import JsonFlag, print_json, print_table
from fsodbench.reports.build import write_report
from fsodbench.reports.discovery import load_studies
from fsodbench.reports.export import build_selected_table, export_scores
from fsodbench.reports.selection import Selection
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.findings import build_findings, describe_missing_runs
from fsodbench.reports.tables.outdated import describe_outdated_runs
from fsodbench.reports.tables.table import to_markdown

app = typer.Typer()


@app.command("report")
def build_report(
    study_or_dir: Annotated[
        str, typer.Argument(help="A study's name, a results directory, or a directory of those.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Write only this table (.tex, .md, .csv) or figure (.pdf, .png)."
        ),
    ] = None,
    methods: Annotated[str, typer.Option(help="Labels, separated by commas, in the order of the rows.")] = "",
    metric: Annotated[str, typer.Option(help="ap50 (the default), ap, ap75 or ar100.")] = "",
    layout: Annotated[str, typer.Option(help="Columns or x axis: shots (the default), sizes or sweep.")] = "",
    setting: Annotated[str, typer.Option(help="The setting of --layout sweep, if several are swept.")] = "",
    group: Annotated[str, typer.Option(help="novel (the default), base, all or harmonic.")] = "",
    size: Annotated[str, typer.Option(help="A size bin; by default all objects.")] = "",
    shots: Annotated[str, typer.Option(help="Shot counts, separated by commas; by default all.")] = "",
    splits: Annotated[str, typer.Option(help="Splits, separated by commas; by default all.")] = "",
    interval: Annotated[
        str, typer.Option(help="margin (the default: half the 95% interval), bounds, std or none.")
    ] = "",
    caption: Annotated[str | None, typer.Option(help="The table's caption.")] = None,
    label: Annotated[str | None, typer.Option(help="The LaTeX label, such as tab:main.")] = None,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Write tables, figures and an HTML page from stored results.

    With a selection such as --methods or --metric, print one table instead, or write it with -o.
    """
    options: dict[str, Any] = {
        "methods": split_items(methods),
        "metric": metric,
        "layout": layout,
        "setting": setting,
        "group": group,
        "size": size,
        "shots": split_items(shots),
        "splits": split_items(splits),
        "interval": interval,
    }
    selection = {name: value for name, value in options.items() if value}
    if output:
        path = export_scores(
            study_or_dir, output, caption=caption, label=label, overwrite=overwrite, **selection
        )
        if as_json:
            print_json({"path": path})
        else:
            print(f"Wrote {path}")
    elif selection or caption or label:
        table = build_selected_table(load_studies(study_or_dir), Selection(**selection), caption, label)
        if as_json:
            print_json(table.data.to_dict("records"))
        else:
            print(to_markdown(table), end="")
    else:
        _write_full_report(study_or_dir, as_json)


def _write_full_report(study_or_dir: str, as_json: bool) -> None:
    page = write_report(study_or_dir)
    messages: dict[str, list[str]] = {}
    if (page.parent / "study.json").is_file():
        study = StudyResults(page.parent)
        warnings = [*study.warnings, *describe_outdated_runs(study)]
        messages = {"Warning": warnings, "Missing": describe_missing_runs(study), **build_findings(study)}
    if as_json:
        warnings = messages.pop("Warning", [])
        missing = messages.pop("Missing", [])
        print_json({"page": page, "warnings": warnings, "missing": missing, "findings": messages})
        return
    rows = [
        (topic if not index else "", line)
        for topic, lines in messages.items()
        for index, line in enumerate(lines)
    ]
    if rows:
        print_table(["About", "Finding"], rows)
    print(f"Wrote {page}")
