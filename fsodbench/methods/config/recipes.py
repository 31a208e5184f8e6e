"""Recipe files: the built-in ones by name, and a user's own by path."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from fsodbench.data.files import read_text
from fsodbench.errors import StudyError, format_unknown_name

Table = Mapping[str, Any]
_BUILT_IN_DIRECTORY = Path(__file__).parents[1] / "recipes"
_MAX_BYTES = 2**20


def is_recipe_file(recipe: str) -> bool:
    return recipe.lower().endswith(".toml")


def get_recipe_name(recipe: str) -> str:
    """The name under which results record the recipe, and under which a study overrides its settings."""
    return Path(recipe).stem if is_recipe_file(recipe) else recipe


def list_built_in_recipes() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN_DIRECTORY.glob("*.toml"))


def read_recipe(recipe: str) -> Table:
    """A built-in recipe, or a TOML file, whose key `extends` may name a built-in recipe to modify."""
    table = dict(_read_table(recipe))
    parent = table.pop("extends", None)
    return table if parent is None else merge_tables(read_recipe(parent), table)


def select_recipe_table(tables: Mapping[str, Table], recipe: str) -> Table:
    """The entry of `tables` for the recipe's name, else for the recipe that it extends, else for "*"."""
    if (name := get_recipe_name(recipe)) in tables:
        return tables[name]
    parent = _read_table(recipe).get("extends")
    return tables.get("*", {}) if parent is None else select_recipe_table(tables, parent)


def _read_table(recipe: str) -> Table:
    return _read_recipe_file(recipe) if is_recipe_file(recipe) else read_built_in_recipe(recipe)


def _read_recipe_file(recipe: str) -> dict[str, Any]:
    path = Path(recipe).expanduser()
    if not path.is_file():
        raise StudyError(f"The recipe file {path} does not exist.")
    if path.stem in list_built_in_recipes():
        raise StudyError(
            f"Rename {path}: its results would be labelled as the built-in recipe {path.stem!r}."
        )
    try:
        table = tomllib.loads(read_text(path, _MAX_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StudyError(f"{path} is not valid TOML: {error}.") from None
    if (parent := table.get("extends")) is not None and parent not in (names := list_built_in_recipes()):
        raise StudyError(
            f"{path}: {format_unknown_name('built-in recipe in `extends`:', str(parent), names)}"
        )
    return table


@cache
def read_built_in_recipe(name: str) -> Table:
    if name not in list_built_in_recipes():
        raise StudyError(format_unknown_name("recipe", name, list_built_in_recipes()))
    return tomllib.loads((_BUILT_IN_DIRECTORY / f"{name}.toml").read_text(encoding="utf-8"))


def merge_tables(defaults: Table, overrides: Table) -> dict[str, Any]:
    """Tables merge and other values replace. A part of another `kind` inherits none of the old settings."""
    merged = dict(defaults)
    for key, value in overrides.items():
        previous = merged.get(key)
        is_same_kind = (
            isinstance(previous, Mapping)
            and isinstance(value, Mapping)
            and ("kind" not in previous or value.get("kind", previous["kind"]) == previous["kind"])
        )
        merged[key] = merge_tables(merged[key], value) if is_same_kind else value
    return merged
