"""Commands that profile and convert models."""

__lazy_modules__ = [
    "fsodbench.bench.profiling.cost_table",
    "fsodbench.bench.profiling.profile",
    "fsodbench.methods.io.convert",
]

import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fsodbench.bench.profiling.cost_table import write_cost_table
from fsodbench.bench.profiling.profile import profile
from fsodbench.cli.options import Device, Overwrite, Plugins, Precision, split_items
from fsodbench.cli.output import JsonFlag, print_json, print_table
from fsodbench.cli.preload import preload_torch
from fsodbench.errors import UserError
from fsodbench.methods.io.convert import convert

app = typer.Typer()


def _parse_counts(option: str, text: str) -> list[int]:
    items = split_items(text)
    if invalid := [item for item in items if not re.fullmatch(r"[0-9]{1,9}", item)]:
        raise UserError(f"--{option} takes non-negative integers, such as 1,20,80, not {invalid[0]!r}.")
    return [int(item) for item in items]


def _parse_size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*([0-9]{1,9})", text):
        return int(match[1]), int(match[2])
    raise UserError(f"--size takes height x width in pixels, such as 600x1000, not {text!r}.")


@app.command("profile")
def profile_models(
    method: Annotated[str, typer.Option(help="One method or several, with synthetic weights.")] = "",
    model: Annotated[Path | None, typer.Option(help="A model file, instead of a method.")] = None,
    images: Annotated[Path | None, typer.Option(help="With --model: time it on these images.")] = None,
    recipe: Annotated[
        str | None, typer.Option(help="paper (the default), laptop, foundation, demo, tiny or a .toml file.")
    ] = None,
    classes: Annotated[str, typer.Option(help="20 by default; several, such as 1,20,80, give a curve.")] = "",
    shots: Annotated[str, typer.Option(help="10 by default; several give a curve.")] = "",
    size: Annotated[str, typer.Option(help="Height x width, such as 600x1000; several give a curve.")] = "",
    repeats: Annotated[int, typer.Option(help="Timed runs, after the warm-up.")] = 5,
    cross_check: Annotated[bool, typer.Option("--cross-check", help="Count MACs with fvcore too.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="Write a results directory; by default every method, at 20 and 80 classes."),
    ] = None,
    plugins: Plugins = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Measure parameters, MACs, latency and memory."""
    options: dict[str, Any] = {
        "shots": _parse_counts("shots", shots),
        "sizes": [_parse_size(item) for item in split_items(size)],
        "repeats": repeats,
        "cross_check": cross_check,
        "plugins": plugins or (),
        "device": device,
        "precision": precision,
    }
    overrides = {"recipe": recipe, "classes": _parse_counts("classes", classes)}
    options |= {key: value for key, value in overrides.items() if value}
    preload_torch()

    if out is None:
        names = split_items(method) or [""]
        rows = [row for name in names for row in profile(name or None, model=model, images=images, **options)]
    elif model or images:
        raise UserError("--out tabulates methods; the cost of a study's trained models is in its cost.csv.")
    else:
        rows = write_cost_table(
            out,
            split_items(method),
            progress=lambda name: print(f"Profiling {name}", file=sys.stderr),
            **options,
        )
    if as_json:
        print_json(rows[0] if len(rows) == 1 else rows)
        return
    _print_profiles(rows)
    if out:
        print(f"Results: {out}; `fsodbench report` writes their tables.")


def _print_profiles(rows: list[dict[str, Any]]) -> None:
    def format_counts(part: dict[str, Any]) -> list[str]:
        return [
            f"{part['params_total'] / 1e6:.2f}",
            f"{part['params_trainable'] / 1e6:.2f}",
            f"{part['gmacs']:.2f}",
        ]

    header = ["Params (M)", "Trainable (M)", "GMACs"]
    first_row = rows[0]
    columns = {
        "Method": "{method}",
        "Classes": "{classes}",
        "Shots": "{shots}",
        "Size": "{height}x{width}",
        "GFLOPs (2 x MACs)": "{gflops:.1f}",
        "Median ms": "{latency_ms:.1f}",
        "95th pct ms": "{latency_p95_ms:.1f}",
        "Images/s": "{fps:.2f}",
        "Peak MiB": "{peak_memory_mb:.0f}",
        "Supports ms, once": "{support_ms:.0f}",
    }
    if len(rows) == 1:
        parts = first_row["parts"] | {"total": first_row}
        print_table(["Part", *header], ([name, *format_counts(part)] for name, part in parts.items()))
        print()
        measurements = [[name, template.format(**first_row)] for name, template in columns.items()]
        print_table(
            measurements[0],
            measurements[1:] + [["Proposals", first_row["proposals"]]] * bool(first_row["proposals"]),
        )
    else:
        cells = [[template.format(**row) for template in columns.values()] for row in rows]
        names = list(columns)
        body = (
            [*row_cells[:4], *format_counts(row), *row_cells[4:]]
            for row_cells, row in zip(cells, rows, strict=True)
        )
        print_table([*names[:4], *header, *names[4:]], body)
    print()
    for check in (row["cross_check"] for row in rows if "cross_check" in row):
        print(
            "fvcore counts {fvcore_gmacs:.3f} GMACs. fsodbench counts {gmacs:.3f}, of which "
            "{fused_attention_gmacs:.3f} is fused attention.".format(**check)
        )
    if "cross_check" in first_row:
        print("fvcore misses fused attention, and counts once a product that is broadcast over classes.")
    print(*dict.fromkeys(note for row in rows for note in row["notes"]), sep="\n")
    print(f"Not in the MACs: {', '.join(sorted({name for row in rows for name in row['uncounted']}))}.")
    conditions = {"timed runs": first_row["repeats"]} | first_row["environment"]
    print("; ".join(f"{key} {value}" for key, value in conditions.items() if value) + ".")


@app.command("convert")
def convert_checkpoint(
    checkpoint: Annotated[Path, typer.Argument(help="A .pth file of FPD or of MMFewShot's Meta R-CNN.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model file to write.")],
    data: Annotated[Path | None, typer.Option(help="The directory that contains the support images.")] = None,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert an FPD or MMFewShot checkpoint to a model file."""
    preload_torch()

    conversion = convert(checkpoint, out, data=data, overwrite=overwrite)
    if as_json:
        print_json({"model": out, **asdict(conversion)})
        return
    row = [
        conversion.method,
        f"ResNet-{conversion.depth}",
        len(conversion.classes),
        conversion.shots,
        len(conversion.unused),
    ]
    print_table(["Method", "Backbone", "Classes", "Shots", "Unused keys"], [row])
    if conversion.unused:
        print("\nThese keys were not used, so the model may not compute what the checkpoint did:")
        print(*(f"  {key}" for key in conversion.unused), sep="\n")
    print("", *conversion.notes, f"Model: {out}", sep="\n")
