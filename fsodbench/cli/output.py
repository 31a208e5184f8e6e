"""Command output: a table, or with `--json` only JSON."""

__lazy_modules__ = ["rich", "rich.console", "rich.table"]

import json
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


def print_json(value: Any) -> None:
    """Print strict JSON: NaN becomes null."""
    print(json.dumps(_replace_non_finite(value), indent=2, default=str))


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print cells as plain text, so that a class named `[bold]` is not parsed as markup."""
    columns = [Column(name, overflow="fold") for name in header]
    table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
