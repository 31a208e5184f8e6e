"""The command that writes the failure explorer."""

__lazy_modules__ = [
    "fsodbench.analysis.failures.analysis",
    "fsodbench.analysis.failures.summaries",
    "fsodbench.analysis.storage.results",
    "fsodbench.bench.diagnosis.study_errors",
    "fsodbench.reports.explorer.build",
]

from pathlib import Path
from typing import Annotated

import typer

from fsodbench.analysis.failures.analysis import analyse_errors
from fsodbench.analysis.failures.summaries import COUNTED_OUTCOMES
from fsodbench.analysis.storage.results import is_study
from fsodbench.bench.diagnosis.study_errors import analyse_study_errors
from fsodbench.cli import options, scoring
from fsodbench.cli.output import JsonFlag, print_json, print_table
from fsodbench.cli.preload import preload_torch
from fsodbench.errors import UserError
from fsodbench.reports.explorer.build import check_explorer_directory, write_explorer

app = typer.Typer()


@app.command("errors")
def explore_errors(
    study: Annotated[
        str, typer.Argument(metavar="STUDY_OR_TRUTH", help="A study, its results directory, or ground truth.")
    ],
    method: Annotated[str, typer.Argument(metavar="A", help="A method of the study, or a detection file.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The directory to write.")],
    other: Annotated[str | None, typer.Argument(metavar="[B]", help="A second one, to compare with.")] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="The study's dataset, or the truth's images if they are not beside it."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="The minimum score in the counts; by default the one with the best F1."),
    ] = None,
    rule: scoring.Rule = None,
    max_detections: scoring.MaxDetections = None,
    sizes: scoring.Sizes = None,
    size_rule: scoring.SizeRule = None,
    subset: scoring.Subset = None,
    dataset: options.RunDataset = None,
    shot_lists: options.ShotLists = None,
    source: options.Source = None,
    split: options.RunSplit = None,
    shots: options.RunShots = None,
    seed: options.RunSeed = None,
    results: Annotated[Path | None, typer.Option(help="The study's results, if `run` had --out.")] = None,
    model_images: Annotated[
        int | None, typer.Option(min=0, help="Test images that get proposals and maps. Default: 500.")
    ] = None,
    dev: options.Dev = False,
    recipe: options.Recipe = None,
    overwrite: options.Overwrite = False,
    plugins: options.Plugins = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Write a page of crops and tables that show where detections fail."""
    check_explorer_directory(out, overwrite=overwrite)
    scoring_options = scoring.collect_scoring_options(rule, max_detections, sizes, size_rule, None, subset)
    study_options = options.drop_unset_options(
        dataset=dataset,
        shot_lists=shot_lists,
        source=source,
        split=split,
        shots=shots,
        seed=seed,
        results=results,
        model_images=model_images,
        dev=dev,
        recipe=recipe,
        plugins=plugins,
    )
    has_file_argument = Path(study).is_file() or Path(method).exists()
    if not is_study(study) and (has_file_argument or (Path(study).exists() and not study_options)):
        for name in study_options:
            raise UserError(f"--{name.replace('_', '-')} is for a study, but {study} is ground truth.")
        analysis = analyse_errors(study, method, other, images=data, threshold=threshold, **scoring_options)
    else:
        scoring.reject_scoring_options(scoring_options)
        preload_torch()
        analysis = analyse_study_errors(
            study,
            method,
            other,
            data=data,
            threshold=threshold,
            device=device,
            precision=precision,
            **study_options,
        )
    page = write_explorer(analysis, out, overwrite=overwrite)

    totals = analysis.class_errors.groupby("method", sort=False)[list(COUNTED_OUTCOMES)].sum()
    counts = totals.to_dict("index")
    notes = list(analysis.notes)
    if missing_count := sum(image.path is None for image in analysis.truth.images):
        notes.append(f"{missing_count:,} image files were not found; give their directory with --data.")
    if as_json:
        print_json({"page": page, "thresholds": analysis.thresholds, "counts": counts, "notes": notes})
        return
    scoring.print_reader_notes(notes, as_json=False)
    print_table(
        ["method", "score from", *COUNTED_OUTCOMES],
        (
            [name, f"{threshold:.3g}", *(f"{count:,}" for count in counts[name].values())]
            for name, threshold in analysis.thresholds.items()
        ),
    )
    print(f"\nWrote {page}")
