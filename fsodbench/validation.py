"""Validating study settings against the signature of the class that receives them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fsodbench.errors import StudyError, format_unknown_name


def validate_settings(
    target: Callable[..., Any], overrides: Mapping[str, Any], section: str
) -> dict[str, Any]:
    """Every keyword-only argument of `target`: its override, converted to its type, or else its default."""
    declared = _get_declared_settings(target)
    prefix = f"{section}." if section else ""
    for key in overrides:
        if key not in declared:
            raise StudyError(format_unknown_name("key", prefix + key, (prefix + name for name in declared)))
    values = {}
    for key, (annotation, default) in declared.items():
        if key in overrides:
            values[key] = _convert_value(annotation, overrides[key], prefix + key)
        elif default is inspect.Parameter.empty:
            raise StudyError(f"`{prefix}{key}` is missing.")
        elif repr(default) != "<factory>":
            values[key] = default
    return values


def list_setting_names(target: Callable[..., Any]) -> list[str]:
    return list(_get_declared_settings(target))


def parse_dataclass[T](target: type[T], overrides: Any, section: str) -> T:
    """Build the keyword-only dataclass `target` from a mapping; `section` prefixes keys in errors."""
    if not isinstance(overrides, Mapping):
        raise StudyError(f"`{section}` must be a table of keys and values, not {overrides!r}.")
    return target(**validate_settings(target, overrides, section))


def select_changed_settings(
    target: Callable[..., Any], overrides: Mapping[str, Any], section: str
) -> dict[str, Any]:
    """The validated settings that differ from their defaults, as JSON values by user-facing name.

    Job keys hash these, so adding a setting to the code changes no key.
    """
    declared = _get_declared_settings(target)
    defaults = {key: default for key, (_, default) in declared.items()}
    if is_dataclass(target):
        defaults |= {
            field.name: field.default_factory()
            for field in fields(target)
            if field.default_factory is not MISSING
        }
    values = validate_settings(target, overrides, section)
    return {key: serialise_settings(value) for key, value in values.items() if value != defaults[key]}


def serialise_settings(value: Any) -> Any:
    """A settings dataclass as the table that a user would write for it; any other value unchanged."""
    return select_changed_settings(type(value), vars(value), "") if is_dataclass(value) else value


@cache
def _get_declared_settings(target: Any) -> dict[str, tuple[Any, Any]]:
    hints = get_type_hints(target if is_dataclass(target) else target.__init__, include_extras=True)
    parameters = inspect.signature(target).parameters.values()
    declared = {
        parameter.name: (hints.get(parameter.name, Any), parameter.default)
        for parameter in parameters
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    # A constructor with `**settings` passes them on to its base class.
    if target.__base__ is not object and any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters
    ):
        return _get_declared_settings(target.__base__) | declared
    return declared


def _convert_value(annotation: Any, value: Any, name: str) -> Any:
    options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    for option in options:
        if isinstance(option, type) and is_dataclass(option) and value is not None:
            return value if isinstance(value, option) else parse_dataclass(option, value, name)
    try:
        converted = _get_type_adapter(annotation).validate_python(value)
    except ValidationError as error:
        reasons = dict.fromkeys(detail["msg"].removeprefix("Input ") for detail in error.errors())
        explanation = "; or ".join(reasons).replace("a valid tuple", "a list, in square brackets")
        raise StudyError(f"`{name}` cannot be {value!r}: {explanation}.") from None
    if _count_booleans(converted) < _count_booleans(value):  # pydantic reads `true` as 1.
        raise StudyError(f"`{name}` cannot be {value!r}: it takes numbers, not true or false.")
    return converted


def _count_booleans(value: Any) -> int:
    return sum(map(_count_booleans, value)) if isinstance(value, list | tuple) else isinstance(value, bool)


@cache
def _get_type_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))
