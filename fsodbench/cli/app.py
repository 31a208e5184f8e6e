"""The `fsodbench` command."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from fsodbench import __version__
from fsodbench.bench.jobs.failures import explain_error
from fsodbench.cli import (
    data,
    errors,
    fitting,
    inspection,
    mmdetection,
    models,
    reporting,
    scoring,
    status,
    studies,
)

app = typer.Typer(
    help="Benchmark and analyse few-shot object detection.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (studies, status, reporting, scoring, errors, models, inspection, fitting):
    app.add_typer(module.app)
app.add_typer(mmdetection.app, name="mmdet")
app.add_typer(data.app, name="data")


@app.callback(invoke_without_command=True)
def _print_version(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        print(f"fsodbench {__version__}")
        raise typer.Exit


def _skip_final_collection() -> None:
    """Skip the garbage collection at exit, unless torch is loaded: nanobind would then report leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def main() -> None:
    atexit.register(_skip_final_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Escapes what the terminal cannot encode.
    try:
        app()
    except Exception as error:
        if (message := explain_error(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(2)
