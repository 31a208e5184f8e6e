"""Loading plug-in files and entry points, and reloading them when their source changes."""

import hashlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fsodbench.errors import StudyError
from fsodbench.methods.catalogue import ENTRY_POINT_GROUP
from fsodbench.methods.plugins.local_modules import MAIN_MODULES, LocalModules, has_stale_bytecode
from fsodbench.methods.plugins.source_files import SourceFile
from fsodbench.store import make_key

_MODULE_PREFIX = "fsodbench_plugin_"


@dataclass(frozen=True)
class PluginSnapshot:
    """The plug-in code that a plan's keys cover. Any process can restore it, even after an edit."""

    files: dict[str, Path] = field(default_factory=dict)  # Plug-in files by module name, in load order.
    sources: dict[str, SourceFile] = field(default_factory=dict)  # By module name.
    digests: dict[tuple[str, str], str] = field(default_factory=dict)  # By the slot and kind of a part.


class PluginLoader:
    """Executes plug-ins, which register themselves in `parts` and `methods`, and records their source."""

    def __init__(self, parts: dict[str, dict[str, Any]], methods: dict[str, Any]) -> None:
        self._parts = parts
        self._methods = methods
        self._modules = LocalModules()
        self._part_sources: dict[type, dict[str, SourceFile]] = {}
        self._loaded_parts: set[type] = set()
        self._loaded_methods: set[str] = set()
        # Modules behind parts that the calling program registered itself. They cannot be reloaded here.
        self._caller_modules: set[str] = set()
        self._has_entry_points = False

    def record_part(self, part: type, caller_name: str) -> None:
        """Record the source of a part that the module `caller_name` registers."""
        self._modules.install_hook()
        self._modules.plugin_packages.add(part.__module__.partition(".")[0])
        sources = self._modules.pin_dependencies({caller_name, *(base.__module__ for base in part.__mro__)})
        self._part_sources[part] = sources
        if not self._modules.is_loading:
            self._caller_modules.update(sources)
            for name, source in sources.items():
                if has_stale_bytecode(name, source):
                    raise StudyError(
                        f"{name} was imported from an outdated .pyc file; delete "
                        f"{source.path.with_name('__pycache__')} and restart Python."
                    )

    def compute_digest(self, part: type) -> str:
        """Digest of the code behind `part` as it was executed. File paths do not affect it."""
        if not (sources := self._get_sources(part)):
            raise StudyError(
                f"{part.__qualname__} has no source file to key its results by; "
                "define it in a .py file and pass that file in `plugins`."
            )
        return make_key(
            sorted(
                ("" if name in MAIN_MODULES or name.startswith(_MODULE_PREFIX) else name, source.digest)
                for name, source in sources
            )
        )

    def load_entry_points(self) -> None:
        if self._has_entry_points:
            return
        self._has_entry_points = True  # A plug-in that calls `find_part` re-enters this method.
        for entry in entry_points(group=ENTRY_POINT_GROUP):
            self._modules.plugin_packages.add(entry.module.partition(".")[0])
            try:
                with self._track_loading(entry.module):
                    self._modules.evict_unpinned([entry.module.partition(".")[0], entry.module])
                    entry.load()
            except Exception as error:
                self._has_entry_points = False
                raise StudyError(
                    f"The installed method {entry.name!r} ({entry.value}) failed to load: "
                    f"{type(error).__name__}: {error}. Repair or uninstall its package."
                ) from error

    def load_file(self, path: Path) -> None:
        """Execute the plug-in file at `path` unless it is loaded."""
        if not path.is_file() or path.suffix != ".py":
            raise StudyError(f"The plug-in {path} is not a Python file.")
        name = _MODULE_PREFIX + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
        self._import_file(name, path.absolute())

    def reload_modified(self) -> None:
        """If the source of any plug-in has changed, reload all of them, since they may share modules."""
        sources = [*self._modules.sources.items()]
        sources += [item for part in self._loaded_parts for item in self._part_sources[part].items()]
        reloadable = {source for name, source in sources if name not in self._caller_modules}
        if self._modules.is_loading or not any(source.is_modified() for source in reloadable):
            return
        files = self._list_files()
        self._unload_plugins()
        self.load_entry_points()
        errors = []
        for name, path in files.items():
            try:
                if path.is_file():
                    self._import_file(name, path)
            except StudyError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def take_snapshot(self, used_parts: Iterable[tuple[str, str]]) -> PluginSnapshot:
        """The loaded code. `used_parts` holds the slot and kind of each part whose results will be stored."""
        sources = {
            name: source for name, source in self._modules.sources.items() if name not in self._caller_modules
        }
        digests = {}
        for slot, kind in used_parts:
            if (part := self._parts[slot][kind]) in self._part_sources:
                digests[slot, kind] = self.compute_digest(part)
                for name, source in self._get_sources(part):
                    if source.is_modified():
                        raise StudyError(
                            f"{source.path} was modified after this program imported the {slot} {kind!r}; "
                            "restart Python, or load that part through `plugins`, which reloads it."
                        )
                    if name not in MAIN_MODULES:
                        sources[name] = source
        return PluginSnapshot(self._list_files(), sources, digests)

    def restore_snapshot(self, snapshot: PluginSnapshot) -> None:
        """Make this process run the code in `snapshot`, or raise StudyError."""
        pinned = self._modules.sources
        outdated = {
            name
            for name, source in snapshot.sources.items()
            if pinned.get(name, source).digest != source.digest
        }
        conflicts = [snapshot.sources[name].path for name in outdated & self._caller_modules]
        if any(source.has_dynamic_imports for source in snapshot.sources.values()):
            # An import by file path bypasses the import hook and reads the current file.
            conflicts += [source.path for source in snapshot.sources.values() if source.is_modified()]
        if conflicts:
            raise StudyError(f"{conflicts[0]} was modified after the study was planned; plan it again.")
        if outdated:
            self._unload_plugins()
        self._modules.evict_unpinned(snapshot.sources)
        pinned.update(snapshot.sources)
        self.load_entry_points()
        for name, path in snapshot.files.items():
            self._import_file(name, path)
        for (slot, kind), digest in snapshot.digests.items():
            if kind in self._parts[slot] and self.compute_digest(self._parts[slot][kind]) != digest:
                raise StudyError(
                    f"The {slot} {kind!r} was modified after the study was planned; plan it again."
                )

    def _get_sources(self, part: type) -> set[tuple[str, SourceFile]]:
        return {item for base in part.__mro__ for item in self._part_sources.get(base, {}).items()}

    def _list_files(self) -> dict[str, Path]:
        sources = self._modules.sources.items()
        return {
            name: source.path
            for name, source in sources
            if name.startswith(_MODULE_PREFIX) and name in sys.modules
        }

    def _import_file(self, name: str, path: Path) -> None:
        if name in sys.modules:
            return
        source = self._modules.sources.get(name) or SourceFile.from_path(path)
        self._reject_shadowed_imports(name, source)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            with self._track_loading(name):
                self._modules.sources[name] = source
                import_module(name)
        except Exception as error:
            lines = [
                frame.lineno
                for frame in traceback.extract_tb(error.__traceback__)
                if frame.filename == str(path)
            ]
            location = f" at line {lines[-1]}" if lines else ""
            raise StudyError(
                f"The plug-in {path} failed{location}: {type(error).__name__}: {error}"
            ) from error

    def _reject_shadowed_imports(self, name: str, source: SourceFile) -> None:
        """Python holds one module per name, so a second plug-in would import the first one's sibling."""
        for imported in sorted(source.list_imports(name) & self._modules.sources.keys()):
            base = source.path.parent.joinpath(*imported.split("."))
            loaded_path = self._modules.sources[imported].path
            for sibling in (base.with_suffix(".py"), base / "__init__.py"):
                if sibling.is_file() and sibling.resolve() != loaded_path.resolve():
                    raise StudyError(
                        f"The plug-in {source.path} imports {imported!r}, which is already loaded from "
                        f"{loaded_path}; rename {sibling}."
                    )

    @contextmanager
    def _track_loading(self, root_name: str) -> Iterator[None]:
        """Attribute new registrations to the module `root_name`. On failure, roll back the partial load."""
        parts = {slot: dict(table) for slot, table in self._parts.items()}
        methods = dict(self._methods)
        known_parts = set(self._part_sources)
        known_names = set(self._modules.sources)
        self._modules.install_hook()
        invalidate_caches()
        was_loading = self._modules.is_loading
        self._modules.is_loading = True
        try:
            yield
            self._modules.pin_dependencies([root_name])
        except BaseException:
            self._modules.unload_modules(self._modules.sources.keys() - known_names)
            self._parts.clear()
            self._parts.update(parts)
            self._methods.clear()
            self._methods.update(methods)
            raise
        finally:
            self._modules.is_loading = was_loading
        for part in self._part_sources.keys() - known_parts:
            # Resolved again, because the plug-in may have extended `sys.path` after it registered `part`.
            self._part_sources[part] = self._modules.pin_dependencies({root_name, *self._part_sources[part]})
            self._loaded_parts.add(part)
        self._loaded_methods |= self._methods.keys() - methods.keys()

    def _unload_plugins(self) -> None:
        for table in self._parts.values():
            for kind in [kind for kind, part in table.items() if part in self._loaded_parts]:
                del table[kind]
        for name in self._loaded_methods:
            self._methods.pop(name, None)
        self._modules.unload_modules(self._modules.sources.keys() - self._caller_modules)
        self._loaded_parts = set()
        self._loaded_methods = set()
        self._has_entry_points = False
