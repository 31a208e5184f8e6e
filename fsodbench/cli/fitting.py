"""Commands for a user's images: creating a study, fitting a detector, and using it."""

__lazy_modules__ = [
    "fsodbench.bench.config.new_study",
    "fsodbench.bench.fitting.detector",
    "fsodbench.bench.fitting.export",
    "fsodbench.bench.fitting.fit",
    "fsodbench.bench.fitting.predictions",
    "fsodbench.bench.fitting.sources",
    "fsodbench.data.export.writers",
    "fsodbench.data.overwrite",
    "fsodbench.methods.registry",
    "fsodbench.types",
]

import re
import shlex
import sys
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fsodbench.bench.config.new_study import new_study
from fsodbench.bench.fitting.detector import load_detector
from fsodbench.bench.fitting.export import export_model
from fsodbench.bench.fitting.fit import fit
from fsodbench.bench.fitting.predictions import assign_ids
from fsodbench.bench.fitting.sources import list_images
from fsodbench.cli.options import (
    Data,
    Dev,
    Device,
    Overwrite,
    Plugins,
    Precision,
    Recipe,
    RunDataset,
    RunMethod,
    RunSeed,
    RunShots,
    RunSplit,
    ShotLists,
    Source,
    Test,
    Train,
    drop_unset_options,
    parse_class_names,
)
from fsodbench.cli.output import JsonFlag, print_json, print_table
from fsodbench.cli.preload import preload_torch
from fsodbench.data.export.writers import check_output, get_label_config_path
from fsodbench.data.overwrite import check_not_input
from fsodbench.errors import UserError
from fsodbench.methods.registry import load_plugin
from fsodbench.types import ImageSet, Objects

app = typer.Typer()

DatasetPath = Annotated[Path, typer.Argument(metavar="PATH", help="A dataset's or a split's directory.")]
Model = Annotated[
    Path, typer.Argument(help="A model file, or the name or file of a study that has been run.")
]


class Format(StrEnum):
    coco = "coco"
    coco_results = "coco-results"
    label_studio = "label-studio"
    yolo = "yolo"
    voc = "voc"


def _load_plugins(plugins: list[Path] | None) -> None:
    for plugin in plugins or ():
        load_plugin(plugin)


@app.command("new")
def create_study(
    path: DatasetPath,
    novel: Annotated[str, typer.Option(help="The novel classes, such as bus,motorbike.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="By default, the directory's name with .toml.")
    ] = None,
    base: Annotated[str, typer.Option(help="The base classes; by default all the others.")] = "",
    shots: Annotated[int, typer.Option(help="Objects of each class to fine-tune on.")] = 10,
    train: Train = None,
    test: Test = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a study file for a directory of labelled images."""
    out = out or Path(f"{path.resolve().stem}.toml")
    new_study(
        path, parse_class_names(novel), out, base=parse_class_names(base), shots=shots, train=train, test=test
    )
    if as_json:
        print_json({"study": out})
    else:
        print(f"{out.read_text(encoding='utf-8')}\nRun it with: fsodbench run {shlex.quote(str(out))}")


@app.command("fit")
def fit_detector(
    path: DatasetPath,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="MODEL", help="The model file to write.")],
    shots: Annotated[int | None, typer.Option(help="Objects of each class to use; by default all.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds shot sampling and training.")] = 0,
    method: Annotated[
        str | None,
        typer.Option(help="Any registered method. By default proto_rcnn, or mask_proto for small objects."),
    ] = None,
    classes: Annotated[str, typer.Option(help="Only these classes, such as car,bus.")] = "",
    train: Train = None,
    recipe: Annotated[
        str, typer.Option(help="laptop, demo (a smaller backbone), tiny or a .toml file.")
    ] = "laptop",
    overwrite: Overwrite = False,
    plugins: Plugins = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Train a detector on a few labelled images."""
    preload_torch()

    _load_plugins(plugins)
    result = fit(
        path,
        out,
        shots=shots,
        seed=seed,
        method=method,
        classes=parse_class_names(classes),
        train=train,
        recipe=recipe,
        overwrite=overwrite,
        device=device,
        precision=precision,
    )
    if result.problems:
        first = result.problems[0]
        count = len(result.problems)
        print(f"{first.file}: {first.message} (1 of {count}; see `fsodbench data check`)", file=sys.stderr)
    if as_json:
        print_json(asdict(result))
        return
    estimate = result.estimate
    per_class = estimate.per_class if estimate else {}
    ap50 = {name: f"{100 * value:.0f}" for name, value in per_class.items() if value is not None}
    print_table(
        ["Class", "Objects", "Estimated AP50"],
        ([name, object_count, ap50.get(name)] for name, object_count in result.objects.items()),
    )
    if estimate:
        procedure = (
            f"by cross-validation over {estimate.images} of the {result.images} images"
            if result.is_cross_validated
            else f"on {estimate.images} labelled images outside the shots"
        )
        print(
            f"\nEstimated AP50: {100 * estimate.ap50:.0f} (95% interval {100 * estimate.low:.0f} to "
            f"{100 * estimate.high:.0f}), {procedure}."
        )
    else:
        print("\nNo estimate: cross-validation needs a class that is in at least two images.")
    print(f"Suggested score threshold: {result.threshold:.2f}\nMethod: {result.method}\nModel: {result.path}")


@app.command("predict")
def predict_images(
    model: Model,
    images: Annotated[list[Path], typer.Argument(help="Image files, directories of them, or video files.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A JSON file; a directory for yolo and voc.")],
    format: Annotated[
        Format, typer.Option(help="coco-results is the list that `loadRes` reads.")
    ] = Format.coco,
    draw: Annotated[
        Path | None, typer.Option(help="A directory for images and videos with the boxes drawn.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="By default the model's threshold; a coco file then keeps every detection."
        ),
    ] = None,
    tile: Annotated[
        int | None,
        typer.Option(metavar="PX", help="Tiles of this side, or 0 for none; by default chosen per image."),
    ] = None,
    frame_stride: Annotated[int, typer.Option(min=1, metavar="N", help="Read every Nth video frame.")] = 1,
    ids_from: Annotated[
        Path | None, typer.Option(metavar="TRUTH", help="A COCO file whose image and category ids to write.")
    ] = None,
    image_url: Annotated[
        str | None, typer.Option(metavar="PREFIX", help="For label-studio: the start of each image's URL.")
    ] = None,
    method: RunMethod = None,
    split: RunSplit = None,
    shots: RunShots = None,
    seed: RunSeed = None,
    data: Data = None,
    dataset: RunDataset = None,
    shot_lists: ShotLists = None,
    source: Source = None,
    dev: Dev = False,
    recipe: Recipe = None,
    overwrite: Overwrite = False,
    plugins: Plugins = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Detect a model's classes in new images or videos."""
    is_coco = format in (Format.coco, Format.coco_results)
    if ids_from and not is_coco:
        raise UserError(f"--ids-from is for the formats coco and coco-results, not {format}.")
    if image_url is not None and format is not Format.label_studio:
        raise UserError(f"--image-url is for the format label-studio, not {format}.")
    preload_torch()

    image_infos = list_images(images, frame_stride)
    check_not_input([out], filter(None, [model, ids_from]))
    check_output(out, format.value, image_infos, overwrite=overwrite)
    if draw:
        check_output(draw, "jpeg", image_infos, overwrite=overwrite)
    _load_plugins(plugins)
    run = drop_unset_options(
        method=method,
        split=split,
        shots=shots,
        seed=seed,
        data=data,
        dataset=dataset,
        shot_lists=shot_lists,
        source=source,
        dev=dev,
        recipe=recipe,
    )
    detector = load_detector(model, device=device, precision=precision, **run)
    image_set = ImageSet(detector.classes, tuple(image_infos), Objects.of())
    image_set = assign_ids(image_set, ids_from) if ids_from else image_set
    predictions = replace(detector.predict(image_infos, tile_px=tile), images=image_set)
    score_threshold = detector.threshold if threshold is None else threshold
    confident = predictions.above(score_threshold)
    # AP needs the low-scoring detections too, whereas label files and drawings are read without their scores.
    written = predictions if is_coco and threshold is None else confident
    written.write(out, format.value, overwrite=overwrite, image_url=image_url)
    if draw:
        confident.draw(draw, overwrite=overwrite)
    counts = {
        name: int((confident.detections.label == label).sum()) for label, name in enumerate(detector.classes)
    }
    totals = {"images": len(predictions.images.images), "written": len(written.detections)}
    if as_json:
        print_json({"out": out, **totals, "threshold": score_threshold, "above_threshold": counts})
    else:
        print_table(["Class", f"Scored {score_threshold:.2f} or more"], counts.items())
        print(f"\nWrote {totals['written']:,} detections in {totals['images']:,} images to {out}")
        if format is Format.label_studio:
            print(f"The project's labelling interface is in {get_label_config_path(out)}")


@app.command("export")
def export_detector(
    model: Model,
    out: Annotated[
        Path, typer.Option("--out", "-o", help="An .onnx file or, for a study's model, a .safetensors file.")
    ],
    size: Annotated[
        str | None,
        typer.Option(metavar="WxH", help="The size of the images to come; by default the training images'."),
    ] = None,
    method: RunMethod = None,
    split: RunSplit = None,
    shots: RunShots = None,
    seed: RunSeed = None,
    data: Data = None,
    dataset: RunDataset = None,
    shot_lists: ShotLists = None,
    source: Source = None,
    dev: Dev = False,
    recipe: Recipe = None,
    overwrite: Overwrite = False,
    plugins: Plugins = None,
    device: Annotated[str | None, typer.Option(help="The --device that the study ran with.")] = None,
    precision: Annotated[str | None, typer.Option(help="The --precision that the study ran with.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model with its supports as an ONNX graph or a model file."""
    size_px = None if size is None else _parse_size(size)
    preload_torch()

    _load_plugins(plugins)
    run = drop_unset_options(
        method=method,
        split=split,
        shots=shots,
        seed=seed,
        data=data,
        dataset=dataset,
        shot_lists=shot_lists,
        source=source,
        dev=dev,
        recipe=recipe,
        device=device,
        precision=precision,
    )
    result = export_model(model, out, size_px=size_px, overwrite=overwrite, **run)
    if as_json:
        print_json(asdict(result))
        return
    print_table(["Label", "Class"], enumerate(result.classes))
    print(f"\nSuggested score threshold: {result.threshold:.2f}")
    if result.input_size_px:
        print("The graph resizes and pads each image to {} x {} pixels.".format(*result.input_size_px))
        if result.tile_px:
            print(
                f"The model was trained on tiles: pass the graph one tile of {result.tile_px} px at a time."
            )
    print(f"Wrote {out}")


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([0-9]+)\s*[xX,]\s*([0-9]+)\s*", text)):
        raise UserError(f"--size takes a width and a height in pixels, such as 1920x1080, not {text!r}.")
    return int(match[1]), int(match[2])
