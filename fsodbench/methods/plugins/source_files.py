"""The content of a Python source file, the modules that it imports, and a digest of its syntax tree."""

import ast
import hashlib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Self

_IMPORT_FUNCTIONS = {"import_module", "__import__", "spec_from_file_location", "SourceFileLoader", "run_path"}
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}


@dataclass(frozen=True)
class SourceFile:
    path: Path
    content: bytes

    @classmethod
    def from_path(cls, path: Path) -> Self:
        return cls(path, path.read_bytes())

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @property
    def digest(self) -> str:
        return compute_code_digest(self.content)

    @property
    def has_dynamic_imports(self) -> bool:
        """Whether the file imports by a computed name or by file path."""
        return any(
            _is_import_call(node) and not _get_literal_name(node) for node in _list_nodes(self.content)
        )

    def is_modified(self) -> bool:
        """Whether the file at `path` is missing or holds other code than `content`."""
        return not self.path.is_file() or self.from_path(self.path).digest != self.digest

    def list_imports(self, module_name: str) -> set[str]:
        """Absolute names that the file may import, in any scope, with their parent packages.

        The result also holds names that are not modules, such as `package.function`.
        """
        package = module_name.split(".")[: None if self.is_package else -1]
        names = {module_name, *self._iterate_static_imports(package)}
        if self.has_dynamic_imports:
            siblings = (module.name for module in pkgutil.iter_modules([str(self.path.parent)]))
            names.update(".".join([*package, name]) for name in siblings if name != self.path.stem)
            names.update(node.value for node in _list_nodes(self.content) if _is_string(node))
        paths = [parts for name in names if all(map(str.isidentifier, parts := name.split(".")))]
        return {".".join(parts[: index + 1]) for parts in paths for index in range(len(parts))} - {
            module_name
        }

    def _iterate_static_imports(self, package: list[str]) -> Iterator[str]:
        for node in _list_nodes(self.content):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parents = package[: len(package) - node.level + 1] if node.level else []
                base = ".".join(filter(None, [*parents, node.module]))
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
            elif _is_import_call(node):
                yield _get_literal_name(node)
            elif self.is_package and _is_string(node):  # `import *` loads the submodules in `__all__`.
                yield ".".join([*package, node.value])


@lru_cache(maxsize=4096)
def compute_code_digest(content: bytes) -> str:
    """SHA-256 that is independent of comments, docstrings, formatting and the Python version."""
    nodes = _list_nodes(content)
    return hashlib.sha256(ascii(_normalize_tree(nodes[0])).encode() if nodes else content).hexdigest()


@lru_cache(maxsize=256)
def _list_nodes(content: bytes) -> list[Any]:
    """All syntax nodes, the root first. Empty if `content` has a syntax error."""
    try:
        return list(ast.walk(ast.parse(content)))
    except (SyntaxError, ValueError):
        return []


def _normalize_tree(node: Any) -> Any:
    """Nested lists without empty fields, since newer Python versions add fields that default to empty."""
    if isinstance(node, list):
        return [_normalize_tree(item) for item in node if not _is_no_op(item)]
    if isinstance(node, ast.Constant):
        return ["Constant", node.value]
    if isinstance(node, ast.JoinedStr):  # Python versions split the literal text of an f-string differently.
        parts: list[Any] = []
        values: list[Any] = node.values
        for is_text, group in groupby(values, _is_string):
            items = list(group)
            parts += ["".join(item.value for item in items)] if is_text else _normalize_tree(items)
        return ["JoinedStr", *filter(None, parts)]
    if isinstance(node, ast.AST):
        fields = {name: _normalize_tree(value) for name, value in ast.iter_fields(node)}
        kept = [(name, value) for name, value in fields.items() if value and name not in _IGNORED_FIELDS]
        return [type(node).__name__, *sorted(kept)]
    return node


def _is_string(node: Any) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_no_op(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and _is_string(node.value))


def _get_function_name(node: Any) -> str:
    return str(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))


def _is_import_call(node: Any) -> bool:
    return isinstance(node, ast.Call) and _get_function_name(node) in _IMPORT_FUNCTIONS


def _get_literal_name(call: Any) -> str:
    """`name` for `import_module("name")` or `__import__("name")`, otherwise an empty string."""
    by_name = _get_function_name(call) in ("import_module", "__import__")
    return str(call.args[0].value) if by_name and len(call.args) == 1 and _is_string(call.args[0]) else ""
