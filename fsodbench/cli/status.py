"""Commands that list the package's contents, and show the store's progress and disk usage."""

__lazy_modules__ = [
    "fsodbench.bench.config.shipped_studies",
    "fsodbench.bench.monitoring.disk",
    "fsodbench.bench.monitoring.status",
    "fsodbench.data.catalog",
    "fsodbench.methods.catalogue",
    "fsodbench.store",
]

from dataclasses import asdict
from datetime import timedelta
from enum import StrEnum
from typing import Annotated

import typer

from fsodbench.bench.config.shipped_studies import list_studies
from fsodbench.bench.monitoring.disk import disk_use
from fsodbench.bench.monitoring.status import STATES, study_status
from fsodbench.cli.output import JsonFlag, print_json, print_table
from fsodbench.data.catalog import DATASETS
from fsodbench.methods.catalogue import list_methods
from fsodbench.store import get_home_directory

app = typer.Typer()


class Listing(StrEnum):
    methods = "methods"
    datasets = "datasets"
    studies = "studies"


@app.command("list")
def list_entries(
    listing: Annotated[Listing | None, typer.Argument()] = None, as_json: JsonFlag = False
) -> None:
    """List the methods, datasets and studies."""
    sources = {"methods": list_methods, "datasets": DATASETS.copy, "studies": list_studies}
    tables = {name: source() for name, source in sources.items() if listing in (None, name)}
    if as_json:
        print_json(tables)
        return
    for name, entries in tables.items():
        print_table([name.capitalize(), ""], entries.items())
        print()


@app.command("status")
def show_status(
    study: Annotated[str | None, typer.Argument(metavar="[STUDY_OR_DIR]", help="By default, all.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the progress of a study's latest run."""
    statuses = study_status(study)
    if as_json:
        print_json([asdict(status) for status in statuses])
        return
    if not statuses:
        print("No study has been run in this store.")
    for status in statuses:
        rows = ([kind, *counts.values()] for kind, counts in status.jobs.items())
        print(f"{status.study}, in {status.folder}")
        print_table(["Job", *map(str.capitalize, STATES)], rows)
        for job in status.running:
            print(f"Running: {job['job']} ({job['share_done']:.0%})")
        for job in status.failed:
            print(f"Failed: {job['job']}: {job['reason']}\n  See {job['folder']}")
        if status.seconds_left != 0:
            remaining = (
                "not known yet"
                if status.seconds_left is None
                else timedelta(seconds=round(status.seconds_left))
            )
            print(f"Time left: {remaining}" + ("" if status.running else ", once it runs"))
        print()


@app.command("disk")
def show_disk_usage(
    clear: Annotated[bool, typer.Option("--clear", help="Delete what no study needs.")] = False,
    features: Annotated[
        bool, typer.Option("--features", help="Count the feature cache as not needed.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the store's disk use, and clear what no study needs."""
    usage = disk_use(clear=clear, features=features)
    if as_json:
        print_json(
            {
                "home": get_home_directory(),
                "cleared": clear,
                "parts": {name: asdict(part) for name, part in usage.items()},
            }
        )
        return
    rows = (
        [
            name,
            f"{part.items:,}",
            f"{part.size_bytes / 1e6:,.1f}",
            f"{part.unneeded_items:,}",
            f"{part.unneeded_bytes / 1e6:,.1f}",
        ]
        for name, part in usage.items()
    )
    print(get_home_directory())
    print_table(["Part", "Items", "MB", "Cleared" if clear else "Not needed", "MB"], rows)
