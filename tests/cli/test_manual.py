"""The manual's examples run: each page's in order, in a directory of miniature inputs."""

import re
import runpy
import shlex
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
from checkout import ROOT
from manual_inputs import INPUT_WRITERS, patch_recipes_and_studies, write_small_study, write_study_dataset
from method_cases import isolate_registry

from fsodbench.bench.config.shipped_studies import list_shipped_paths
from fsodbench.bench.config.study import read_study
from fsodbench.bench.execution.workers import WorkerConfig
from fsodbench.methods.config.recipes import read_built_in_recipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("data/*.md"))]
SKIPPED_COMMANDS = {
    r"make |pip ": "installs packages; tests/test_package.py installs this one",
    r"python benchmarks/": "takes minutes",
    r"fsodbench data fetch ": "downloads; tests/data/test_fetch.py runs it against a local server",
    r"fsodbench mmdet ": "needs MMDetection; `make test-mmdet` runs it",
    r"fsodbench run .*--slurm": "needs SLURM; `make test-slow` runs it",
    r"fsodbench export .*\.onnx": "takes ten seconds; tests/bench/test_onnx.py runs it",
    r"fsodbench convert ": "needs a published checkpoint; tests/methods/test_convert.py builds one",
}
PLACEHOLDERS = {"STUDY": "voc-laptop", "DIR": "VOCdevkit", "TRUTH": "truth.json"}


def iterate_examples(page):
    """The language and text of each block of Python or TOML, and of each shell command."""
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
        if language in ("python", "toml"):
            yield language, text
        elif language in ("sh", "console"):
            prompt = r"\$ " if language == "console" else ""
            for line in re.findall(rf"^{prompt}([^#\n].*)", text.replace("\\\n", ""), re.M):
                for command in line.replace(".venv/bin/", "").split(" && "):
                    if not any(re.match(pattern, command) for pattern in SKIPPED_COMMANDS):
                        yield "sh", command


@pytest.fixture(scope="module")
def manual_directory(tmp_path_factory):
    """Small recipes and studies, run in this process, and one store for all the pages."""
    directory = tmp_path_factory.mktemp("manual")
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_recipes_and_studies(directory, monkeypatch)
        read_built_in_recipe.cache_clear()  # Earlier tests have read the real recipes, and later ones will.
        monkeypatch.setattr(
            WorkerConfig,
            "from_options",
            lambda runtime, *_: WorkerConfig((runtime,), threads=1, is_inline=True),
        )
        monkeypatch.setattr("fsodbench.cli.studies.get_worker_context", lambda: None)
        torch.set_num_threads(1)
        yield directory
    read_built_in_recipe.cache_clear()
    torch.set_num_threads(threads)


def skip_profiling():
    """Plans made in this context have no cost or attention jobs."""
    return mock.patch("fsodbench.bench.planning.request.select_profiled_cell", return_value=None)


class PageRunner:
    """Runs the examples of one page."""

    def __init__(self, run_cli):
        self.run_cli = run_cli
        self.namespace = {"__name__": "__main__"}
        self.completed_studies = set()

    def run_command(self, line):
        program, *arguments = shlex.split(re.sub(r" \[.*\]", "", line).replace("~/", ""), comments=True)
        assert program == "fsodbench", f"Add `{line}` to SKIPPED_COMMANDS, with the reason."
        arguments = [PLACEHOLDERS.get(argument, argument) for argument in arguments]
        if arguments[0] in ("plan", "run") and arguments[1] in list_shipped_paths() and "--data" in arguments:
            write_study_dataset(arguments[1], Path(arguments[arguments.index("--data") + 1]))
        input_names = [argument for before, argument in pairwise(arguments) if before not in ("-o", "--out")]
        self.write_inputs(input_names, needs_results=arguments[0] not in ("plan", "run"))
        if arguments[0] == "run":
            self.run_study(*arguments[1:], *([] if "--seeds" in arguments else ["--seeds", "0"]))
        else:
            self.assert_success(*arguments)

    def run_python(self, code):
        self.write_inputs(re.findall(r'"([^"]+)"', code), needs_results="run_plan" not in code)
        with skip_profiling():
            exec(code, self.namespace)

    def plan_example(self, text, name):
        """A study, or some of its keys, saved under the name that the next command gives it."""
        self.assert_success("plan", write_small_study(Path(name or "example.toml"), text))

    def write_inputs(self, names, needs_results):
        for name in names:
            if (write := INPUT_WRITERS.get(Path(name).name)) and not Path(name).exists():
                write(Path(name))
            if needs_results and name in list_shipped_paths().keys() - self.completed_studies:
                self.completed_studies.add(name)
                generated = read_study(name)[0].dataset.scenes
                self.run_study(
                    name, *([] if generated else ["--data", write_study_dataset(name, Path(f"{name}-data"))])
                )

    def run_study(self, *arguments):
        """Cost, maps and the closing report take most of a small run's time, and are tested elsewhere."""
        with (
            skip_profiling(),
            mock.patch("fsodbench.cli.studies.write_report", lambda directory: directory / "index.html"),
        ):
            self.assert_success("run", *arguments)

    def assert_success(self, *arguments):
        status, output, errors = self.run_cli(*arguments)
        assert status == 0 and output, (
            f"`fsodbench {shlex.join(map(str, arguments))}` failed. A file that it reads needs an entry in "
            f"tests/manual_inputs.py.\n{output}{errors}"
        )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(iterate_examples(page))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_documented_examples_run(page, manual_directory, run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FSODBENCH_HOME", str(manual_directory / "home"))
    monkeypatch.chdir(tmp_path)
    runner = PageRunner(run_cli)
    blocks = [*iterate_examples(page), ("sh", "")]
    with isolate_registry():
        for (language, text), (_, following) in pairwise(blocks):
            if language == "toml":
                runner.plan_example(text, next(iter(re.findall(r"\S+\.toml", following)), None))
            elif language == "python":
                runner.run_python(text)
            else:
                runner.run_command(text)


@pytest.mark.parametrize("script", sorted(ROOT.glob("analysis/*.py")), ids=lambda script: script.name)
def test_analysis_scripts_run_on_committed_results(script, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("sys.argv", [str(script), "reports/voc-laptop"])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert all(method in printed for method in ("meta_rcnn", "drd", "ffa", "xqsa"))
    assert "NaN" not in printed
