"""Commands that inspect a method: its attention maps, and its conformance to the contract."""

__lazy_modules__ = [
    "fsodbench.bench.heatmap",
    "fsodbench.data.overwrite",
    "fsodbench.methods.conformance",
    "fsodbench.reports.plots.map_figure",
]

import tomllib
from pathlib import Path
from typing import Annotated

import typer

from fsodbench.bench.heatmap import heatmap
from fsodbench.cli.options import (
    Data,
    Dev,
    Device,
    Overwrite,
    Plugins,
    Precision,
    Recipe,
    RunDataset,
    ShotLists,
    Source,
    StudyName,
    split_items,
)
from fsodbench.cli.output import JsonFlag, print_json, print_table
from fsodbench.cli.preload import preload_torch
from fsodbench.data.overwrite import check_not_input
from fsodbench.errors import UserError
from fsodbench.methods.conformance import check_method
from fsodbench.reports.plots.map_figure import check_figure_path, write_map_figure

app = typer.Typer()


def _parse_point(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.strip("() ").split(","))
    except ValueError:
        raise UserError(f"--point takes X,Y in the image's pixels, such as 120,80, not {text!r}.") from None
    return x, y


@app.command("heatmap")
def draw_heatmaps(
    study: StudyName,
    image: Annotated[Path, typer.Argument(help="An image file, or the name of one of the study's images.")],
    class_name: Annotated[str, typer.Option("--class", help="The class whose maps are drawn.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The .png or .pdf file to write.")],
    method: Annotated[str, typer.Option(help="One method or several; by default all the study's.")] = "",
    point: Annotated[str | None, typer.Option(help="X,Y; by default the best detection's centre.")] = None,
    data: Data = None,
    dataset: RunDataset = None,
    shot_lists: ShotLists = None,
    source: Source = None,
    split: Annotated[str | None, typer.Option(help="The class split, if the study has several.")] = None,
    shots: Annotated[str | None, typer.Option(help="By default the study's largest shot count.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default the study's first.")] = None,
    dev: Dev = False,
    recipe: Recipe = None,
    overwrite: Overwrite = False,
    plugins: Plugins = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Draw the attention maps of a study's scored models on an image."""
    preload_torch()

    check_not_input([out], [image])
    check_figure_path(out, overwrite=overwrite)
    result = heatmap(
        study,
        image,
        class_name,
        split_items(method),
        point=None if point is None else _parse_point(point),
        split=split,
        shots=shots,
        seed=seed,
        data=data,
        dataset=dataset,
        shot_lists=shot_lists,
        source=source,
        dev=dev,
        recipe=recipe,
        plugins=plugins or (),
        device=device,
        precision=precision,
    )
    x, y = result.point
    left, top, *_ = result.window
    run = result.run
    title = f"{result.name} in {image.name}; {run.shots} shots, seed {run.seed}"
    write_map_figure(result.maps, (x - left, y - top), title, out, overwrite=overwrite)
    kinds: dict[str, dict[str, None]] = {}
    for entry in result.maps:
        kinds.setdefault(entry.method, {})[entry.kind] = None
    if as_json:
        kinds_by_method = {method: list(method_kinds) for method, method_kinds in kinds.items()}
        location = {"point": result.point, "window": result.window, "shots": run.shots, "seed": run.seed}
        print_json({"figure": out, "class": result.name, **location, "maps": kinds_by_method})
        return
    print_table(
        ["Method", "Maps"],
        ([method, ", ".join(method_kinds)] for method, method_kinds in kinds.items()),
        title,
    )
    print(f"\nPoint: {x:.0f},{y:.0f}\nFigure: {out}")


@app.command("check-method")
def check_conformance(
    method: Annotated[str, typer.Argument(help="A registered method's name.")],
    plugins: Plugins = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting, as a line of TOML.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a method against the contract; exit with 1 on failure."""
    try:
        settings = tomllib.loads("\n".join(assignments or ()))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"""--set takes TOML, such as 'detector.checkpoint = "NAME"': {error}.""") from None
    preload_torch()

    outcomes = check_method(method, settings, plugins=plugins or ())
    if as_json:
        print_json(
            {
                "method": method,
                "failures": {check: failure for check, failure in outcomes.items() if failure},
                "checks": [*outcomes],
            }
        )
    else:
        rows = ([check.replace("_", " "), failure or "passed"] for check, failure in outcomes.items())
        print_table(["Check", "Result"], rows, method)
    if any(outcomes.values()):
        raise typer.Exit(1)
