"""An import hook that executes local modules from pinned source, so that the code that ran is known.

A module is local unless it belongs to the standard library, fsodbench or an installed distribution. Its
source is read once. Neither a later edit nor a cached `.pyc` file changes what an import of it executes.
"""

import sys
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import distributions
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from fsodbench.methods.plugins.source_files import SourceFile

MAIN_MODULES = frozenset({"__main__", "__mp_main__"})
# These cannot be imported a second time, so they are not local even as editable installations.
_LIBRARIES = sys.stdlib_module_names | {"fsodbench", "numpy", "scipy", "timm", "torch", "torchvision"}


class LocalModules:
    """A `sys.meta_path` finder."""

    def __init__(self) -> None:
        self.sources: dict[str, SourceFile] = {}  # Pinned source by module name.
        self.plugin_packages: set[str] = set()  # Top-level names that are local even if installed.
        self.is_loading = False  # If true, every local module is pinned when it is imported.

    def install_hook(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if target is not None and name in self.sources:  # `importlib.reload` asks for the current file.
            self.sources[name] = SourceFile.from_path(self.sources[name].path)
        source = self.pin_module(name) if self.is_loading else self.sources.get(name)
        if source is None:
            return None
        loader = _PinnedLoader(name, source, self)
        return spec_from_file_location(name, source.path, loader=loader)  # type: ignore[arg-type]

    def pin_module(self, name: str) -> SourceFile | None:
        """The pinned source of `name`, read now if necessary. None unless it is a local module."""
        if name not in self.sources and (path := self.find_local_file(name)):
            self.sources[name] = SourceFile.from_path(path)
        return self.sources.get(name)

    def pin_dependencies(self, names: Iterable[str]) -> dict[str, SourceFile]:
        """The sources of the local modules in `names` and of all that they import, transitively."""
        closure: dict[str, SourceFile] = {}
        pending = set(names)
        visited = set(pending)
        while pending:
            name = pending.pop()
            if self.is_loading:
                self.evict_unpinned([name])
            if source := self.pin_module(name):
                closure[name] = source
                pending |= (imported := source.list_imports(name)) - visited
                visited |= imported
        return closure

    def evict_unpinned(self, names: Iterable[str]) -> None:
        """Unload the local modules in `names` that were imported without the hook, from unknown source."""
        for name in sorted(set(names) - self.sources.keys() - MAIN_MODULES):
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if spec and not getattr(spec, "_initializing", False) and self.find_local_file(name):
                # A re-imported package has no attributes for submodules that stay in `sys.modules`.
                submodules = [other for other in sys.modules if other.startswith(f"{name}.")]
                self.unload_modules({name, *submodules} - self.sources.keys())

    def unload_modules(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.sources.pop(name, None)
            module = sys.modules.pop(name, None)
            parent_name, _, attribute = name.rpartition(".")
            parent = sys.modules.get(parent_name)
            if module and parent and vars(parent).get(attribute) is module:
                delattr(parent, attribute)

    def find_local_file(self, name: str) -> Path | None:
        """The `.py` file of `name` if it is a local module. Nothing is imported."""
        top_level = name.partition(".")[0]
        if top_level in _LIBRARIES - MAIN_MODULES:
            return None
        origin, _ = self._locate_module(name)
        if not origin or (path := Path(origin).absolute()).suffix != ".py" or not path.is_file():
            return None
        return path if top_level in self.plugin_packages or not _is_installed(name, path) else None

    def _locate_module(self, name: str) -> tuple[str | None, list[str]]:
        """The file of a module and, for a package, the directories of its submodules."""
        if module := sys.modules.get(name):
            attributes = getattr(module, "__dict__", {})
            return attributes.get("__file__"), list(attributes.get("__path__") or ())
        parent_name, _, last_name = name.rpartition(".")
        if parent_name:
            spec = PathFinder.find_spec(last_name, self._locate_module(parent_name)[1])
        else:
            specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
            spec = next(filter(None, specs), None)
        return (spec.origin, list(spec.submodule_search_locations or ())) if spec else (None, [])


class _PinnedLoader(SourceFileLoader):
    def __init__(self, name: str, source: SourceFile, modules: LocalModules) -> None:
        super().__init__(name, str(source.path))
        self._source = source
        self._modules = modules

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source.content, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        if self._modules.is_loading:
            self._modules.evict_unpinned(self._source.list_imports(self.name))
        super().exec_module(module)


def has_stale_bytecode(name: str, source: SourceFile) -> bool:
    """Whether `name` was imported without the hook from a `.pyc` file that does not match `source`."""
    loader = getattr(getattr(sys.modules.get(name), "__spec__", None), "loader", None)
    if type(loader) is not SourceFileLoader or source.is_modified():
        return False
    return loader.get_code(loader.name) != loader.source_to_code(source.path.read_bytes(), loader.path)


def _is_installed(name: str, path: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    depth = min(name.count(".") + (path.name == "__init__.py"), len(path.parents) - 1)
    return path.relative_to(path.parents[depth]).as_posix() in _list_installed_files(path.parents[depth])


@cache
def _list_installed_files(directory: Path) -> frozenset[str]:
    """The files that `pip install --target directory` recorded."""
    records = (package.read_text("RECORD") or "" for package in distributions(path=[str(directory)]))
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())
