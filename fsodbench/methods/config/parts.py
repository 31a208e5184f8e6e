"""The settings of a method's parts, and validation of the classes that plug-ins register."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fsodbench.errors import StudyError, format_unknown_name
from fsodbench.methods.config.recipes import Table, merge_tables
from fsodbench.methods.contract import FewShotDetector, Part
from fsodbench.methods.registry import find_part
from fsodbench.methods.stages import PartSettings, Stage
from fsodbench.validation import list_setting_names, validate_settings


def find_detector_type(kind: str) -> type[FewShotDetector]:
    detector_type = find_part("detector", kind)
    if not issubclass(detector_type, FewShotDetector):
        raise StudyError(f"The detector {kind!r} must be a subclass of FewShotDetector.")
    name = detector_type.__name__
    slots = list(detector_type.slots)
    if "detector" not in slots:
        raise StudyError(
            f"{name}.slots must be a tuple that includes 'detector', not {detector_type.slots!r}."
        )
    slots.remove("detector")
    if slots and inspect.getattr_static(detector_type, "assemble") is vars(FewShotDetector)["assemble"]:
        raise StudyError(f"{name}.assemble does not make the slots {slots}; override it, or remove them.")
    return detector_type


def select_base_stage_detector(settings: Table) -> dict[str, Any]:
    """A detector's resolved settings as those of its `base_stage_kind`, if it declares one."""
    detector_type = find_detector_type(settings["kind"])
    if (kind := vars(detector_type).get("base_stage_kind")) is None:
        return dict(settings)
    base_type = find_detector_type(kind)
    if not issubclass(detector_type, base_type):
        raise StudyError(
            f"{detector_type.__name__}.base_stage_kind = {kind!r} must name one of its base classes."
        )
    names = list_setting_names(base_type)
    return {"kind": kind} | {name: value for name, value in settings.items() if name in names}


def resolve_part(slot: str, options: Table, part_defaults: Sequence[Table], section: str) -> dict[str, Any]:
    """A part's `kind` and all its settings. `part_defaults` holds defaults by kind; later tables override."""
    options = dict(options)
    if (kind := options.pop("kind", None)) is None:
        raise StudyError(f"`{section}.kind` is missing.")
    part_type = find_part(slot, kind)
    for defaults in reversed(part_defaults):
        options = {**defaults.get(kind, {}), **options}
    settings = validate_settings(part_type, options, section)
    _validate_part_type(part_type, settings)
    return {"kind": kind, **settings}


def resolve_stage_parts[StageType: Stage](
    stage: StageType, name: str, parts: PartSettings, part_defaults: Sequence[Table], slots: Sequence[str]
) -> StageType:
    """The stage with its `parts` validated. A part that it adds or replaces gets its kind's defaults."""
    overrides = {}
    for slot, options in stage.parts.items():
        if slot not in slots:
            raise StudyError(format_unknown_name(f"slot in `{name}.parts`:", slot, slots))
        section = f"{name}.parts.{slot}"
        merged = merge_tables(parts, {slot: options})[slot]
        is_same_kind = slot in parts and merged["kind"] == parts[slot]["kind"]
        if slot == "detector" and not is_same_kind:
            raise StudyError(f"`{section}.kind` cannot be {merged['kind']!r}: all stages share one detector.")
        resolved = resolve_part(slot, merged, part_defaults, section)
        overrides[slot] = {key: resolved[key] for key in options} if is_same_kind else resolved
    return replace(stage, parts=overrides)


def _validate_part_type(part_type: type[Part], settings: Table) -> None:
    if missing := sorted(getattr(part_type, "__abstractmethods__", ())):
        raise StudyError(f"{part_type.__name__} must define `{missing[0]}`.")
    for attribute in ("inference_settings", "finetune_settings"):
        if unknown := [name for name in vars(part_type).get(attribute, ()) if name not in settings]:
            raise StudyError(
                format_unknown_name(f"setting in {part_type.__name__}.{attribute}:", unknown[0], settings)
            )
