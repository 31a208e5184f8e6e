"""The parts and methods that a study can name."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from fsodbench.errors import StudyError, format_unknown_name
from fsodbench.methods import catalogue
from fsodbench.methods.contract import Part
from fsodbench.methods.plugins.loader import PluginLoader, PluginSnapshot

_CORE = (
    "backbones.frozen",
    "backbones.resnet",
    "backbones.timm_pyramid",
    "rcnn.calibration",
    "rcnn.detector",
    "rcnn.fully_connected",
    "rcnn.layer4",
    "rcnn.levelwise_rpn",
    "fcos.detector",
    "fusion",
)
_parts: dict[str, dict[str, type[Part]]] = defaultdict(dict)
_methods: dict[str, "Method"] = {}
_plugins = PluginLoader(_parts, _methods)


@dataclass(frozen=True)
class Method:
    """A detector, an aggregator and a fusion, by their registered names, and settings in every recipe.

    `recipes` holds further settings by recipe name, or under "*" for all others. A study overrides those.
    `is_adapter` marks a method that runs another library's model, which lists of a recipe's methods omit.
    """

    name: str
    detector: str
    aggregator: str = "none"
    fusion: str = "none"
    settings: Mapping[str, Any] = field(default_factory=dict)
    recipes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    is_adapter: bool = False


def register[PartType: type[Part]](slot: str, kind: str) -> Callable[[PartType], PartType]:
    """Make a class available to settings as `SLOT.kind = KIND`."""

    def add_part(part: PartType) -> PartType:
        if _parts[slot].setdefault(kind, part) is not part:
            raise StudyError(f"Two {slot} parts are named {kind!r}; rename the one in {part.__module__}.")
        if not _is_built_in(part):
            _plugins.record_part(part, sys._getframe(1).f_globals.get("__name__", part.__module__))
        return part

    return add_part


def register_method(method: Method) -> Method:
    if _methods.setdefault(method.name, method) != method:
        raise StudyError(f"Two methods are named {method.name!r}; rename the one in the plug-in.")
    return method


def get_methods() -> dict[str, Method]:
    """Every registered method, plug-ins included."""
    _load_installed()
    return dict(_methods)


def find_method(name: str) -> Method:
    if name not in get_methods():
        raise StudyError(format_unknown_name("method", name, _methods))
    return _methods[name]


def find_part(slot: str, kind: str) -> type[Part]:
    _load_installed()
    if not isinstance(kind, str) or kind not in _parts[slot]:
        raise StudyError(format_unknown_name(slot, str(kind), _parts[slot]))
    return _parts[slot][kind]


def find_kind(kind: str) -> type[Part]:
    """The part named `kind`, in any slot."""
    _load_installed()
    known = {name: part for slot in _parts.values() for name, part in slot.items()}
    if kind not in known:
        raise StudyError(format_unknown_name("kind of part", kind, known))
    return known[kind]


def list_parts(slot: str) -> dict[str, type[Part]]:
    """The parts that fit a slot, by kind."""
    _load_installed()
    return dict(_parts.get(slot, {}))


def list_slots() -> list[str]:
    _load_installed()
    return [slot for slot, parts in _parts.items() if parts]


def get_revision(part: type[Part]) -> str:
    """What stored results depend on: the revision number and, for a plug-in, a digest of its loaded code."""
    return str(part.revision) if _is_built_in(part) else f"{part.revision}:{_plugins.compute_digest(part)}"


def load_plugin(path: str | Path) -> None:
    """Run a Python file that registers parts and methods. After an edit, its new code replaces the old."""
    reload_plugins()
    _plugins.load_file(Path(path))


def reload_plugins() -> None:
    """Reload the plug-in files and entry points if their source has changed since they were loaded."""
    _load_installed()
    _plugins.reload_modified()


def snapshot_plugins(used_parts: Iterable[tuple[str, str]]) -> PluginSnapshot:
    """The loaded plug-in code, for `restore_plugins`. `used_parts` holds `(slot, kind)` pairs."""
    return _plugins.take_snapshot(used_parts)


def restore_plugins(snapshot: PluginSnapshot) -> None:
    """Make this process run the plug-in code in `snapshot`, or raise StudyError."""
    _load_built_in()
    _plugins.restore_snapshot(snapshot)


def _is_built_in(part: type[Part]) -> bool:
    return part.__module__.startswith("fsodbench.")


def _load_installed() -> None:
    _load_built_in()
    _plugins.load_entry_points()


@cache
def _load_built_in() -> None:
    for module in (*_CORE, *catalogue.list_zoo_modules()):
        import_module(f"fsodbench.methods.{module}")
