"""Options common to several commands, and the parsing of their comma-separated values."""

import csv
import re
from pathlib import Path
from typing import Annotated, Any

import typer

StudyName = Annotated[str, typer.Argument(metavar="STUDY", help="A shipped study's name, or a TOML file.")]
Data = Annotated[Path | None, typer.Option(help="The dataset's directory.")]
ShotLists = Annotated[Path | None, typer.Option(help="The directory of shot lists, instead of the study's.")]
Source = Annotated[Path | None, typer.Option(help="The directory of the dataset for base training.")]
Dev = Annotated[bool, typer.Option("--dev", help="Score on held-out training images; use it for all tuning.")]
Recipe = Annotated[
    str | None,
    typer.Option(help="paper, laptop, foundation, demo, tiny or a .toml file; by default the study's."),
]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", help="A Python file that registers methods.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, typer.Option(help="auto, fp32 or bf16.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output, even if edited.")]
Python = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The interpreter that has MMDetection. Default: the current one."),
]
Train = Annotated[str | None, typer.Option(help="The training list or split, if not the default.")]
Test = Annotated[str | None, typer.Option(help="The test list or split, if not the default.")]
RunDataset = Annotated[str | None, typer.Option(help="The dataset, if the study is a suite.")]
RunMethod = Annotated[str | None, typer.Option(help="The study's method, if it has several.")]
RunSplit = Annotated[str | None, typer.Option(help="The study's class split, if it has several.")]
RunShots = Annotated[str | None, typer.Option(help="By default the study's largest shot count.")]
RunSeed = Annotated[int | None, typer.Option(help="By default the study's first seed.")]


def drop_unset_options(**options: object) -> dict[str, Any]:
    """The options that were given: those that are neither None nor an unset flag."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def split_items(text: str) -> list[str]:
    """Split at commas, except within a variant's brackets."""
    return [item.strip() for item in re.findall(r"(?:[^,\[]|\[[^\]]*\]*)+", text) if item.strip()]


def parse_class_names(text: str) -> list[str]:
    """Split at commas. A class name that contains a comma must be in double quotes."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True)) if name.strip()]
