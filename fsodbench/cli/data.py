"""Commands that check and fetch datasets."""

__lazy_modules__ = [
    "fsodbench.data.check",
    "fsodbench.data.fetch",
    "fsodbench.store",
    "rich.console",
    "rich.progress",
]

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TaskID

from fsodbench.cli.options import Test, Train
from fsodbench.cli.output import JsonFlag, print_json, print_table
from fsodbench.data.check import TOO_SMALL_PX, DataReport, check_dataset
from fsodbench.data.fetch import fetch_dataset
from fsodbench.store import get_home_directory

app = typer.Typer(help="Check and fetch datasets.", no_args_is_help=True)


@app.command("check")
def check_data(
    path: Annotated[
        Path, typer.Argument(help="A dataset's directory, a split's directory or an annotation file.")
    ],
    train: Train = None,
    test: Test = None,
    image_size: Annotated[
        int, typer.Option(help="The longer side, in pixels, that training will use.")
    ] = 640,
    sheet: Annotated[
        Path | None, typer.Option(help="Where to write the contact sheet.  [default: under FSODBENCH_HOME]")
    ] = None,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Decode every image of a large dataset.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Count a dataset's objects, draw a contact sheet and list every problem."""
    sheet = sheet or get_home_directory() / "sheets" / f"{path.resolve().stem}.jpg"
    report = check_dataset(
        path, train=train, test=test, image_size_px=image_size, sheet=sheet, thorough=thorough
    )
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report)


def _print_report(report: DataReport) -> None:

    print(
        f"{report.format.upper()}: {report.images:,} images ({report.negatives:,} without objects), "
        f"{report.objects:,} objects ({report.objects_left_out:,} excluded), {len(report.classes):,} classes"
    )
    if report.test is None:
        print("No test split: a study holds images out by seed.\n")
    else:
        print(
            f"Training: {report.train} ({report.train_images:,} images). "
            f"Test: {report.test} ({report.test_images:,} images).\n"
        )
    columns = {
        "objects": report.classes,
        "usable": report.usable,
        **report.sizes,
        "too small": report.too_small,
    }
    print_table(
        ["class", *columns],
        ([name, *(column[name] for column in columns.values())] for name in report.classes),
    )
    print()
    if too_small_count := sum(report.too_small.values()):
        print(
            f"{too_small_count:,} objects are under {TOO_SMALL_PX} pixels at an image size of "
            f"{report.image_size_px}; use a larger size or tiles."
        )
    if report.contact_sheet:
        print(f"Contact sheet: {report.contact_sheet}")
        if not report.decoded:
            print("Only the images' headers and trailers were read; --thorough also finds near-duplicates.")
    print(f"Problems: {len(report.problems):,}")
    for problem in report.problems:
        line = f"{problem.file}{f':{problem.line}' if problem.line else ''}: {problem.message}"
        print("  " + "".join(character if character.isprintable() else "?" for character in line))


@app.command("fetch")
def fetch_data(
    name: Annotated[
        str, typer.Argument(help="voc or coco. For dota, dior and nwpu, prints where to obtain them.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="The directory to unpack into.  [default: data/NAME]")
    ] = None,
    mirror: Annotated[str | None, typer.Option(help="The base URL of a mirror of the archives.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download a dataset, verify its checksums and unpack it."""
    task_ids: dict[str, TaskID] = {}
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:

        def report_progress(archive: str, completed: int, total: int) -> None:
            if archive not in task_ids:
                task_ids[archive] = display.add_task(archive, total=total)
            display.update(task_ids[archive], completed=completed)

        directory = fetch_dataset(name, out or Path("data", name), mirror=mirror, progress=report_progress)
    if as_json:
        print_json({"dataset": name, "folder": directory})
    else:
        print(f"{name} is in {directory}")
