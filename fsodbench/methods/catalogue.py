"""The names of the methods, found without importing torch."""

import ast
from importlib.metadata import entry_points
from pathlib import Path

ENTRY_POINT_GROUP = "fsodbench.methods"
_ZOO_DIRECTORY = Path(__file__).with_name("zoo")


def _list_zoo_files() -> list[Path]:
    """The method files in `zoo/` and its subpackages, by method name."""
    return sorted(_ZOO_DIRECTORY.rglob("[a-z]*.py"), key=lambda file: file.stem)


def list_zoo_modules() -> list[str]:
    """The built-in methods' modules, relative to `fsodbench.methods`."""
    return [
        ".".join(file.relative_to(_ZOO_DIRECTORY.parent).with_suffix("").parts) for file in _list_zoo_files()
    ]


def list_built_in_methods() -> dict[str, str]:
    """Each built-in method's name and the first line of its file."""
    return {
        file.stem: (ast.get_docstring(ast.parse(file.read_bytes())) or "").split("\n")[0]
        for file in _list_zoo_files()
    }


def list_methods() -> dict[str, str]:
    """Built-in and installed methods, each with a one-line description."""
    return list_built_in_methods() | {
        entry.name: f"From {entry.module}." for entry in entry_points(group=ENTRY_POINT_GROUP)
    }
