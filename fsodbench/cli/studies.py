"""Commands that plan and run studies."""

__lazy_modules__ = [
    "fsodbench.analysis.storage.flags",
    "fsodbench.analysis.storage.results",
    "fsodbench.analysis.summary",
    "fsodbench.bench.config.cluster",
    "fsodbench.bench.config.shipped_studies",
    "fsodbench.bench.config.study",
    "fsodbench.bench.engine.forkserver",
    "fsodbench.bench.forecast",
    "fsodbench.bench.papers",
    "fsodbench.bench.planning.plan",
    "fsodbench.bench.run",
    "fsodbench.bench.suite",
    "fsodbench.data.files",
    "fsodbench.reports.build",
    "fsodbench.reports.study",
    "fsodbench.reports.tables.suite",
]

import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fsodbench.analysis.storage.flags import select_current
from fsodbench.analysis.storage.results import Results
from fsodbench.analysis.summary import summarise
from fsodbench.bench.config.cluster import Cluster
from fsodbench.bench.config.shipped_studies import find_study
from fsodbench.bench.config.study import read_study
from fsodbench.bench.engine.forkserver import get_worker_context
from fsodbench.bench.forecast import forecast
from fsodbench.bench.papers import locate_paper_studies, run_papers
from fsodbench.bench.planning.plan import plan_study
from fsodbench.bench.run import Outcome, run_plan
from fsodbench.bench.suite import SuiteOutcome, list_suite_datasets, run_suite
from fsodbench.cli.options import (
    Data,
    Dev,
    Device,
    Plugins,
    Precision,
    Recipe,
    ShotLists,
    Source,
    StudyName,
    split_items,
)
from fsodbench.cli.output import JsonFlag, print_json, print_table
from fsodbench.cli.preload import preload_torch
from fsodbench.data.files import format_truncated_list
from fsodbench.errors import UserError
from fsodbench.reports.build import write_report
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.suite import build_suite_tables

app = typer.Typer()

Methods = Annotated[str, typer.Option(help="Only these methods, such as ffa,xqsa.")]
Shots = Annotated[str, typer.Option(help="These shot counts, such as 1,10.")]
Seeds = Annotated[str, typer.Option(help="These seeds, such as 0,1.")]
Datasets = Annotated[str, typer.Option(help="Only these datasets of a suite, such as uodd,clipart1k.")]
Out = Annotated[Path | None, typer.Option(help="The results directory; by default runs/STUDY.")]
Workers = Annotated[int | None, typer.Option(help="Concurrent jobs; by default one for each GPU or core.")]
Threads = Annotated[int | None, typer.Option(help="Threads for each worker.")]
Slurm = Annotated[bool, typer.Option("--slurm", help="Run the jobs through SLURM.")]
Sbatch = Annotated[list[str] | None, typer.Option(help="An option for sbatch, such as partition=gpu.")]


def _build_request(parameters: dict[str, Any]) -> dict[str, Any]:
    """`plan_study`'s options, from the parameters common to `plan` and `run`."""
    sbatch = dict(option.removeprefix("--").partition("=")[::2] for option in parameters["sbatch"] or ())
    if sbatch and not parameters["slurm"]:
        raise UserError("--sbatch needs --slurm.")
    return (
        {name: split_items(parameters[name]) for name in ("methods", "shots", "seeds")}
        | {
            name: parameters[name]
            for name in ("dev", "recipe", "device", "precision", "shot_lists", "source")
        }
        | {
            "plugins": parameters["plugins"] or (),
            "cluster": Cluster(sbatch) if parameters["slurm"] else None,
        }
    )


@app.command("plan")
def estimate_study(
    context: typer.Context,
    study: StudyName,
    data: Data = None,
    datasets: Datasets = "",
    shot_lists: ShotLists = None,
    source: Source = None,
    out: Out = None,
    methods: Methods = "",
    shots: Shots = "",
    seeds: Seeds = "",
    dev: Dev = False,
    recipe: Recipe = None,
    plugins: Plugins = None,
    device: Device = "auto",
    precision: Precision = "auto",
    workers: Workers = None,
    threads: Threads = None,
    slurm: Slurm = False,
    sbatch: Sbatch = None,
    timed: Annotated[
        bool, typer.Option("--time", help="Time a few steps, to estimate hours and disk.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a study, and estimate its jobs, time and disk."""
    _check_study_name(study)
    preload_torch()

    def compute_forecast(
        name: str, data_directory: Path | None, output_directory: Path | None, dataset: str | None = None
    ) -> Any:
        options: dict[str, Any] = {
            "out": output_directory,
            "dataset": dataset,
            "workers": workers,
            "threads": threads,
        } | _build_request(context.params)
        return forecast(
            name, data_directory, timed=timed and (name == study or data_directory is not None), **options
        )

    if is_suite := _is_suite(study, datasets):
        names, absent_names = list_suite_datasets(study, data, split_items(datasets))
        forecasts = [compute_forecast(study, data, out and out / name, name) for name in names]
        _report_absent_datasets(absent_names)
    elif _is_papers(study):
        forecasts = [
            compute_forecast(entry.study, entry.directory, out and out / entry.study)
            for entry in locate_paper_studies(data)
        ]
    else:
        forecasts = [compute_forecast(study, data, out)]
    if as_json:
        records = [asdict(entry) for entry in forecasts]
        print_json(records if is_suite or _is_papers(study) else records[0])
        return
    for entry in forecasts:
        for message in entry.excluded_data:
            print(message)
        print_table(
            ["Job", "Done", "To do"],
            ([kind, *counts.values()] for kind, counts in entry.jobs.items()),
            entry.study,
        )
        if not entry.data_checked:
            print("\nThe data was not checked, so no job counts as done; give its directory with --data.\n")
        elif entry.hours is None:
            print("\nAdd --time to estimate hours and disk from a few timed steps.\n")
        elif any(counts["to_do"] for counts in entry.jobs.values()):
            hint = "" if entry.features_counted else ", besides any frozen features (--time counts those)"
            hours = f"{entry.hours:.1f} hours" if entry.hours >= 1 else f"{60 * entry.hours:.1f} minutes"
            print(
                f"\nAbout {hours} with --workers {entry.workers}, and {entry.disk_gb:.2f} GB of disk{hint}.\n"
            )


@app.command("run")
def run_study(
    context: typer.Context,
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A shipped study, a TOML file, or `papers`.")],
    data: Data = None,
    datasets: Datasets = "",
    shot_lists: ShotLists = None,
    source: Source = None,
    out: Out = None,
    methods: Methods = "",
    shots: Shots = "",
    seeds: Seeds = "",
    dev: Dev = False,
    recipe: Recipe = None,
    plugins: Plugins = None,
    device: Device = "auto",
    precision: Precision = "auto",
    workers: Workers = None,
    threads: Threads = None,
    ranks: Annotated[int, typer.Option(help="GPUs, or processes, for each base training.")] = 1,
    slurm: Slurm = False,
    sbatch: Sbatch = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write losses to OUT/tensorboard.")
    ] = False,
    export_sets: Annotated[
        bool, typer.Option("--export-sets", help="Write the test and base sets to OUT/sets, as COCO files.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a study's pending jobs, then write its report."""
    _check_study_name(study)
    try:
        if workers != 1 and not slurm:
            get_worker_context()
        preload_torch()

        request = _build_request(context.params)
        execution_options: dict[str, Any] = {
            "workers": workers,
            "threads": threads,
            "ranks": ranks,
            "tensorboard": tensorboard,
            "export_sets": export_sets,
        }
        if _is_suite(study, datasets):
            options = request | execution_options
            has_failed = _report_suite(
                run_suite(study, data, out, datasets=split_items(datasets), **options), as_json
            )
        elif _is_papers(study):
            has_failed = _report_papers(*run_papers(data, out, request, **execution_options), as_json)
        else:
            outcome = run_plan(plan_study(study, data, **request), out, **execution_options)
            summary = _report_outcome(outcome, as_json)
            if as_json:
                print_json(summary)
            has_failed = bool(outcome.failures)
    except KeyboardInterrupt:
        print("Interrupted. Finished jobs are kept, and the same command resumes the run.", file=sys.stderr)
        raise typer.Exit(130) from None
    if has_failed:
        raise typer.Exit(1)


def _is_papers(study: str) -> bool:
    return study == "papers" and not Path(study).is_file()


def _is_suite(study: str, datasets: str) -> bool:
    is_suite = not _is_papers(study) and read_study(study)[0].suite is not None
    if datasets and not is_suite:
        raise UserError(f"--datasets selects from a suite, and {study} has no `suite` table.")
    return is_suite


def _check_study_name(study: str) -> None:
    """Reject an unknown study name before torch is imported, which takes seconds."""
    if not _is_papers(study):
        find_study(study)


def _report_outcome(outcome: Outcome, as_json: bool, *, has_report: bool = False) -> dict[str, Any]:
    """Print a run's failures and, unless it `has_report`, write that. Without `as_json`, print its AP50."""
    by_reason = defaultdict(list)
    for name, reason in outcome.failures.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        print(f"Failed: {names[0]}{others}: {reason}", file=sys.stderr)
    results = Results(outcome.folder)
    scores = results.read_table("scores")
    page = None
    if len(scores.columns):
        page = outcome.folder / "index.html" if has_report else write_report(outcome.folder)
    elif not (results.info.methods or as_json):
        print(f"Wrote shots/ and sets/ to {outcome.folder}; add detections with `fsodbench import`.")
    rows = (
        summarise(scores).query("size == 'all' and metric == 'ap50'").to_dict("records")
        if len(scores)
        else []
    )
    if rows and not as_json:
        cells = [
            [
                row["method"] + (f" (outdated, {row['archive']})" if row.get("outdated") else ""),
                *(row[name] for name in ("split", "shots", "group")),
                f"{100 * row['mean']:.1f}",
                row["seeds"],
                f"{100 * row['low']:.1f} to {100 * row['high']:.1f}" if row["seeds"] > 1 else "",
            ]
            for row in rows
            if row["objects"]
        ]
        header = ["Method", "Split", "Shots", "Classes", "AP50", "Seeds", "95% interval"]
        print_table(header, cells, results.info.name)
        print(f"\nReport: {page}")
    cost = select_current(results.read_table("cost"))
    if "timed_alone" in cost and len(untimed := cost.loc[cost["timed_alone"].eq(False), "method"]):
        print(
            f"No latency was recorded for {format_truncated_list(untimed.unique())}, "
            "because the machine was busy. Repeat the command when it is idle.",
            file=sys.stderr,
        )
    return {"report": page, "jobs_run": outcome.jobs_run, "failures": outcome.failures, "ap50": rows}


def _report_absent_datasets(names: list[str]) -> None:
    if names:
        print(f"The suite is partial; not found: {format_truncated_list(names, 13)}.", file=sys.stderr)


def _report_suite(outcome: SuiteOutcome, as_json: bool) -> bool:
    """Returns whether any job failed."""
    # The directory may also hold datasets that an earlier command selected.
    studies = [StudyResults(path.parent) for path in sorted(outcome.directory.glob("*/study.json"))]
    tables = build_suite_tables(studies)
    page = write_report(outcome.directory) if tables else None
    summaries = {
        name: _report_outcome(member, as_json, has_report=bool(page))
        for name, member in outcome.outcomes.items()
    }
    if as_json:
        means = [row for table in tables if "rank" in table.data for row in table.data.to_dict("records")]
        print_json({"report": page, "means": means, "datasets": summaries, "absent": outcome.absent_datasets})
    elif page:
        for table in reversed(tables):
            print()
            print_table(table.header, (row.cells for row in table.rows), table.title)
        print(f"\nReport: {page}")
    _report_absent_datasets(outcome.absent_datasets)
    return any(member.failures for member in outcome.outcomes.values())


def _report_papers(
    outcomes: dict[str, Outcome], skipped: dict[str, str], has_rejected_study: bool, as_json: bool
) -> bool:
    """Returns whether anything failed."""
    summaries = {name: _report_outcome(outcome, as_json) for name, outcome in outcomes.items()}
    if as_json:
        print_json({"studies": summaries, "not_run": skipped})
    elif skipped:
        print()
        print_table(["Study", "Why"], skipped.items(), "Not run")
    return has_rejected_study or any(outcome.failures for outcome in outcomes.values())
