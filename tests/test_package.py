"""The package's declared dependencies, and its installation from a wheel or from git."""

import ast
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from checkout import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]


def test_every_imported_library_is_a_declared_dependency():
    def normalise_name(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [
        item for name, extra in project["optional-dependencies"].items() if name != "dev" for item in extra
    ]
    # torch installs the Triton that matches it, and the GPU operators work without one.
    declared = {"fsodbench", "triton", *map(normalise_name, project["dependencies"] + extras)}
    imported = set()
    for path in ROOT.glob("fsodbench/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    installed = packages_distributions()
    assert {"torch", "typer"} <= imported & installed.keys()
    assert not {
        name
        for name in imported & installed.keys()
        if declared.isdisjoint(map(normalise_name, installed[name]))
    }


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_runs_the_demo_outside_the_checkout(source, tmp_path):
    """The new environment reuses the current site-packages. From git, it installs the last commit."""
    venv.create(environment := tmp_path / "environment")
    python = environment / "bin/python"
    command = environment / "bin/fsodbench"
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([*PIP, "--python", python, "install", "--no-deps", requirement], check=True)
    (packages / "site-packages.pth").write_text(sysconfig.get_path("purelib"))

    (directory := tmp_path / "some where").mkdir()

    def read_output(*arguments):
        return subprocess.run(arguments, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert read_output(python, "-c", "import fsodbench; print(fsodbench.__file__)").startswith(str(packages))
    assert "fpd-table1" in read_output(command, "list", "studies")
    read_output(command, "run", "demo", "--recipe", "tiny", "--methods", "ffa", "--seeds", "0")
    assert "ffa" in (directory / "runs/demo-tiny/index.html").read_text(encoding="utf-8")
