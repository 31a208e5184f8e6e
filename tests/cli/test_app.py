"""The command line's imports and options, the public functions, and their documentation."""

import ast
import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import typer.main
from checkout import ROOT

import fsodbench
from fsodbench.cli.app import app
from fsodbench.cli.options import parse_class_names, split_items

PAGES = sorted(
    [
        ROOT / "README.md",
        *(page for directory in ("docs", "data", "methods") for page in ROOT.glob(f"{directory}/*.md")),
    ]
)


requires_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs `__lazy_modules__`")


def list_imported_packages(*arguments, status=0):
    command = [sys.executable, "-X", "importtime", "-m", "fsodbench", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == status, process.stderr
    packages = set(re.findall(r"\| +(\w+)$", process.stderr, re.M))
    assert "typer" in packages
    return packages


def list_commands(command, *path):
    """The leaf commands under `command`, by their full names."""
    if not hasattr(command, "commands"):
        return {" ".join(path): command}
    groups = (list_commands(child, *path, name) for name, child in command.commands.items())
    return {name: leaf for group in groups for name, leaf in group.items()}


@requires_lazy_imports
@pytest.mark.parametrize(
    ("command", "status"), [("--help", 0), ("list", 0), ("run --mistyped", 2), ("run dmeo", 2)]
)
def test_help_listings_and_usage_errors_import_no_numeric_library(command, status):
    assert not {"torch", "numpy", "pandas"} & list_imported_packages(*command.split(), status=status)


@requires_lazy_imports
def test_status_and_score_import_neither_torch_nor_pandas(tmp_path):
    box = {"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 20]}
    truth = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 64, "height": 64}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [box | {"id": 1}],
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (tmp_path / "detections.json").write_text(json.dumps([box | {"score": 0.9}]))
    for arguments in (["status"], ["score", tmp_path / "truth.json", tmp_path / "detections.json"]):
        assert not {"torch", "pandas"} & list_imported_packages(*arguments)


def test_public_functions_are_visible_to_dir_and_type_checkers():
    tree = ast.parse((ROOT / "fsodbench/__init__.py").read_bytes())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    exported = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    assert exported == {name: getattr(fsodbench, name).__module__ for name in fsodbench.__all__}
    assert exported.keys() <= set(dir(fsodbench))


def test_every_recipe_option_documents_toml_files():
    commands = list_commands(typer.main.get_command(app)).values()
    options = [option for command in commands for option in command.params if "--recipe" in option.opts]
    assert options and all(".toml" in option.help for option in options)


@pytest.mark.parametrize("name", fsodbench.__all__)
def test_public_function_is_callable_and_documented(name):
    assert callable(getattr(fsodbench, name))
    assert f"`{name}`" in (ROOT / "docs" / "python.md").read_text(encoding="utf-8")


def test_benchmark_times_every_command_and_public_function(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from commands import ROWS, UNTIMED_COMMANDS

    timed = [*UNTIMED_COMMANDS, *(name for row in ROWS for name in (row.command, *row.functions))]
    for name in (*fsodbench.__all__, *list_commands(typer.main.get_command(app))):
        assert any(f"{line} ".startswith(f"{name} ") for line in timed), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_documented_commands_options_and_links_exist(page):
    text = page.read_text(encoding="utf-8")
    code = "".join(re.findall(r"^```\w*\n(.*?)^```", text, re.M | re.S))
    for line in re.findall(r"^(?:\$ )?(?:\.venv/bin/)?fsodbench (.*?)\\?$", code, re.M):
        command = typer.main.get_command(app)
        arguments = shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        known = {option for parameter in command.params for option in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= known, line
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_list_options_keep_commas_inside_brackets_and_quotes():
    assert split_items("drd, ffa[shots=mean,transfer=false],") == ["drd", "ffa[shots=mean,transfer=false]"]
    assert parse_class_names('bus, "car, parked",sign [red') == ["bus", "car, parked", "sign [red"]


def test_version_option_matches_pyproject(run_cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    assert run_cli("--version") == (0, f"fsodbench {version}\n", "")
