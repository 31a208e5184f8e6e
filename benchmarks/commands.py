"""Time and peak memory of every command and public function, as the table of docs/timings.md.

    python benchmarks/commands.py [--seed 2027]

Each cell is one run in a new process. The rows run in order, so later ones read what earlier ones wrote.
"""

import argparse
import os
import shlex
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from command_inputs import add_runs, write_inputs
from usage import measure_process


class Size(NamedTuple):
    images: int
    methods: int  # Synthetic, in addition to the one that is trained.
    seeds: int
    depth: int  # Of the checkpoint's ResNet.
    recipe: str  # For `profile`, which trains nothing.
    classes: int


class Row(NamedTuple):
    command: str  # Without `fsodbench`. Braces take the fields of `Size`. Empty for a function without one.
    functions: tuple[str, ...] = ()
    code: str = ""  # Runs before the command, or instead of it.
    sized: bool = True  # False if it has only one input.
    status: int = 0


def _create_plot_row(function: str, table: str, arguments: str = "frame, ax") -> Row:
    lines = [
        "from matplotlib.figure import Figure",
        f"frame, ax = fsodbench.load_results('study', {table!r}), Figure().subplots()",
        f"fsodbench.{function}({arguments})",
    ]
    return Row("", (function,), "; ".join(lines))


SIZES = {"small": Size(120, 2, 2, 50, "demo", 5), "large": Size(1680, 4, 5, 101, "laptop", 80)}
UNTIMED_COMMANDS = ("mmdet predict", "mmdet profile", "predict_mmdet", "profile_mmdet")  # Need MMDetection.
# The archive is already in the directory, so nothing is downloaded.
_LOCAL_ARCHIVE = """
import hashlib, os
from fsodbench.data.fetch import ARCHIVES, Archive
with open("dior.tar", "rb") as file:
    digest = hashlib.file_digest(file, "sha256").hexdigest()
ARCHIVES["voc"] = (Archive("dior.tar", os.path.getsize("dior.tar"), digest),)
"""
_WITH_TORCH = (
    "plan",
    "run study",
    "run papers",
    "run suite",
    "heatmap",
    "fit",
    "predict",
    "profile",
    "convert",
    "check",
    "errors study",
    "export",
)
_SCORE = Row("score dior/train.json a.json --errors", ("score",))
_RUN = Row("run study.toml --seeds 0 --workers 1", ("plan_study", "run_plan"))
ROWS = (
    Row("--help", sized=False),
    Row("list", sized=False),
    Row("run demo --mistyped", sized=False, status=2),
    Row("data check dior", ("check_dataset",)),
    Row("data fetch voc --out .", ("fetch_dataset",), _LOCAL_ARCHIVE),
    Row("", ("open_dataset",), "fsodbench.open_dataset('dior')"),
    Row("", ("read_labels",), "fsodbench.read_labels('dior')"),
    _SCORE,
    Row("compare dior/train.json a.json b.json", ("compare_files",)),
    Row("rescore dior/train.json a.json", ("rescore_files",)),
    Row("errors dior/train.json a.json b.json -o errors", ("analyse_errors", "write_explorer")),
    Row("new dior --novel ship -o new.toml", ("new_study",)),
    Row("plan study.toml", ("forecast",)),
    _RUN,
    Row(
        "run papers --data dior --recipe tiny --methods frw --seeds 0 --workers 1",
        ("run_papers",),
        sized=False,
    ),
    Row("run suite.toml --data . --seeds 0 --workers 1", ("run_suite",)),
    Row("status", ("study_status",)),
    Row("disk", ("disk_use",)),
    Row("import study test.json --label external --shots 10 --seed 0", ("import_detections",)),
    Row("compare study m0 m1", ("compare",)),
    Row("rescore study", ("rescore",)),
    Row("report study", ("write_report",)),
    Row("report study -o scores.tex", ("export_scores",)),
    Row("", ("load_results",), "fsodbench.load_results('study')"),
    _create_plot_row("plot_ap_by_shots", "scores"),
    _create_plot_row("plot_ap_by_size", "scores"),
    _create_plot_row(
        "plot_ap_by_setting", "scores", "frame.assign(method='m[x=' + frame['method'] + ']'), ax"
    ),
    _create_plot_row("plot_ap_by_cost", "scores", "frame.assign(gmacs=frame['method'].str.len()), ax"),
    _create_plot_row("plot_paired_gains", "paired", "frame, ax, frame['method'].iloc[0]"),
    _create_plot_row("plot_error_types", "errors"),
    Row("heatmap study.toml test0 --class ship -o maps.png", ("heatmap",)),
    Row("errors study.toml ffa m0 -o study-errors", ("analyse_study_errors",)),
    Row("export study.toml -o ffa.safetensors", ("export_model",)),
    Row("fit dior --shots {seeds} --recipe tiny -o model.safetensors", ("fit",)),
    Row("predict model.safetensors dior/test -o new.json", ("load_detector", "Detector.predict")),
    Row("predict model.safetensors clip.mp4 -o clip.json", ("load_detector", "Detector.predict")),
    Row("export model.safetensors -o model.onnx", ("export_model",)),
    Row("profile --method ffa --recipe {recipe} --classes {classes}", ("profile",)),
    Row("profile --recipe tiny --classes 20 --out cost", ("write_cost_table",), sized=False),
    Row("convert published.pth -o converted.safetensors", ("convert",)),
    Row("check-method frw", ("check_method",), sized=False),
)
# The command as its script starts it, with a timer around the functions that it wraps.
_CHILD = """
import atexit, functools, importlib, sys, time
import fsodbench

seconds = []
def add_timer(function):
    def call_timed(*arguments, **options):
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result
    return call_timed

if {torch}:
    import fsodbench.bench.engine.preload
for name in {functions}:
    *classes, name = name.split(".")
    module = importlib.import_module(fsodbench._PUBLIC["load_detector" if classes else name])
    owner = functools.reduce(getattr, classes, module)
    setattr(owner, name, add_timer(getattr(owner, name)))
atexit.register(lambda: print("\\n", sum(seconds)))
{code}
if sys.argv[1:]:
    from fsodbench.cli.app import main
    main()
"""


def measure_row(row: Row, size: Size) -> list[str]:
    """Seconds in total and in the row's functions, and peak MiB."""
    child = _CHILD.format(functions=row.functions, code=row.code, torch=row.command.startswith(_WITH_TORCH))
    usage = measure_process(
        "-c", child, *shlex.split(row.command.format(**size._asdict())), status=row.status
    )
    function_seconds = f"{float(usage.output.split()[-1]):.2f}" if row.functions else ""
    print(f"{usage.wall_s:6.2f} s {usage.cpu_s:6.2f} CPU s  {row.command or row.code}", file=sys.stderr)
    return [f"{usage.wall_s:.2f}", function_seconds, f"{usage.peak_mib:.0f}"]


def measure_rows(directory: Path, size: Size, seed: int) -> list[list[str]]:
    directory.mkdir()
    os.environ["FSODBENCH_HOME"] = str(directory / "home")
    measured = []
    with chdir(directory):
        write_inputs(size.images, size.seeds, size.depth, seed)
        measure_row(_SCORE, size)  # The first use after installation compiles the scoring kernels.
        for row in ROWS:
            measured.append(measure_row(row, size) if row.sized or size is SIZES["small"] else [""] * 3)
            if row is _RUN:
                add_runs(size.methods, seed)
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2027, help="The seed of the inputs.")
    seed = parser.parse_args().seed
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package is compiled once, too.
    with tempfile.TemporaryDirectory() as scratch:
        columns = [measure_rows(Path(scratch, name), size, seed) for name, size in SIZES.items()]
    print("| Command | Function | Small: s | Function's s | MiB | Large: s | Function's s | MiB |")
    print("|---|---|" + "--:|" * 6)
    for row, small, large in zip(ROWS, *columns, strict=True):
        command = row.command.format(seeds="K", recipe="R", classes="N")
        names = [command and f"`{command}`", ", ".join(f"`{name}`" for name in row.functions)]
        print("|", " | ".join([*names, *small, *large]), "|")


if __name__ == "__main__":
    main()
