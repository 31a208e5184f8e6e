"""Commands that predict and profile with an MMDetection model."""

__lazy_modules__ = ["fsodbench.bench.profiling.mmdetection", "rich.console", "rich.progress"]

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from fsodbench.bench.profiling.mmdetection import predict_mmdet, profile_mmdet
from fsodbench.cli.options import (
    Device,
    Overwrite,
    Python,
    parse_class_names,
)
from fsodbench.cli.output import JsonFlag, print_json, print_table

app = typer.Typer(help="Predict or profile with an MMDetection model.", no_args_is_help=True)

Config = Annotated[
    Path, typer.Argument(help="An MMDetection 3 config. It is Python code, and it is executed.")
]
Checkpoint = Annotated[Path, typer.Argument(help="Its .pth file.")]
Images = Annotated[Path, typer.Argument(help="An image, a directory of images, or with --subset a dataset.")]
Subset = Annotated[str | None, typer.Option(help="A dataset's list or split, such as test.")]
Classes = Annotated[
    str, typer.Option(help="The model's classes in order, instead of the checkpoint's names.")
]


@app.command("predict")
def predict_images(
    config: Config,
    checkpoint: Checkpoint,
    images: Images,
    out: Annotated[Path, typer.Option("--out", "-o", help="The COCO file to write.")],
    subset: Subset = None,
    classes: Classes = "",
    overwrite: Overwrite = False,
    device: Device = "auto",
    python: Python = None,
    as_json: JsonFlag = False,
) -> None:
    """Write detections that `score` and `import` take."""
    with Progress(console=Console(stderr=True), transient=True) as display:
        task = display.add_task("Predicting", total=None)
        summary = predict_mmdet(
            config,
            checkpoint,
            images,
            out,
            overwrite=overwrite,
            subset=subset,
            classes=parse_class_names(classes),
            device=device,
            python=python,
            progress=lambda count, total: display.update(task, completed=count, total=total),
        )
    if as_json:
        print_json({"file": out, **asdict(summary)})
        return
    print_table(
        ["Images", "Classes", "Detections"], [[summary.images, len(summary.classes), summary.detections]]
    )
    if summary.unused_keys:
        print("\nThe model does not use these keys of the checkpoint:", *summary.unused_keys, sep="\n  ")
    print(f"\nDetections: {out}")


@app.command("profile")
def profile_model(
    config: Config,
    checkpoint: Checkpoint,
    images: Images,
    subset: Subset = None,
    classes: Classes = "",
    study: Annotated[str | None, typer.Option(help="Add the row to this study's cost.csv.")] = None,
    label: Annotated[
        str | None, typer.Option(help="With --study: the label that `import` was given.")
    ] = None,
    device: Device = "auto",
    python: Python = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure parameters, MACs, latency and memory, as for the built-in methods."""
    row = profile_mmdet(
        config,
        checkpoint,
        images,
        subset=subset,
        classes=parse_class_names(classes),
        device=device,
        python=python,
        study=study,
        label=label,
    )
    if as_json:
        print_json(row)
    else:
        print_table(
            ["Measure", "Value"],
            ([key, f"{value:.2f}" if isinstance(value, float) else value] for key, value in row.items()),
        )
