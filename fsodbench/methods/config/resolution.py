"""From a method, a recipe and a study's overrides to one complete, validated `Settings`.

Later layers override earlier ones: the recipe's common settings, those for the detector and those for the
method, the same three of the study, the method's own, and last a variant's.
Tables under `parts` give the defaults of one kind of part.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial, reduce
from itertools import chain, product
from typing import Any

from fsodbench.errors import StudyError, format_unknown_name
from fsodbench.methods.config.parts import find_detector_type, resolve_part, resolve_stage_parts
from fsodbench.methods.config.recipes import Table, merge_tables, read_recipe, select_recipe_table
from fsodbench.methods.config.settings import RESCORER_SLOT, Settings
from fsodbench.methods.contract import FewShotDetector
from fsodbench.methods.registry import find_kind, find_method, find_part, get_methods, list_parts, list_slots
from fsodbench.methods.stages import CustomStage, FineTuning, Stage
from fsodbench.validation import parse_dataclass, validate_settings

_COMMON_SECTIONS = ("query", "support", "base", "finetune", "other_objects")
_STANDARD_STAGES = ("base", "finetune")
_UNUSED_STAGE = {"steps": 0, "lr": 1.0}  # For a standard stage that is neither in `stages` nor configured.
_METHOD_SLOTS = ("detector", "aggregator", "fusion")
_RESERVED_STAGE_NAMES = (
    "mining",
    "adapt",
    "parts",
    "detectors",
    "methods",
    "stages",
    "query",
    "support",
    "other_objects",
)


class MissingSectionError(StudyError):
    """The recipe has no settings for a section that the method needs."""


def resolve_settings(
    method: str, recipe: str, study: Table | None = None, variant: Table | None = None
) -> Settings:
    """The settings of a method. Like a recipe, `study` may hold tables by detector, method and part."""
    declaration = find_method(method)
    recipe_table = dict(read_recipe(recipe))
    _require_tables(recipe_table.pop("fit", {}), "fit")
    study, variant = study or {}, variant or {}
    _validate_shared_layer(recipe_table)
    _validate_shared_layer(study)
    _validate_sections(variant)
    detector = variant.get("detector", {}).get("kind", declaration.detector)
    detector_type = find_detector_type(detector)
    slots = (*detector_type.slots, *detector_type.optional_slots, RESCORER_SLOT)

    kinds = {slot: getattr(declaration, slot) for slot in _METHOD_SLOTS}
    method_layer = merge_tables(
        {slot: {"kind": kind} for slot, kind in kinds.items() if slot in slots or kind != "none"},
        declaration.settings,
    )
    recipe_layers, study_layers = (_list_layers(source, detector_type) for source in (recipe_table, study))
    if detector == declaration.detector:
        recipe_layers += [
            select_recipe_table(declaration.recipes, recipe),
            _get_method_layer(recipe_table, method),
        ]
        study_layers.append(_get_method_layer(study, method))
    else:  # The method's other settings are specific to its detector.
        method_layer = {slot: method_layer[slot] for slot in ("aggregator", "fusion") if slot in method_layer}
    # A layer that all methods share may configure slots that this detector lacks.
    absent_slots = set(list_slots()) - set(slots)
    shared_layers = [
        {key: value for key, value in layer.items() if key not in absent_slots}
        for layer in (*recipe_layers, *study_layers)
    ]
    layers = [{"stages": detector_type.stages}, *shared_layers, method_layer, variant]
    tree: dict[str, Any] = reduce(merge_tables, layers, {})
    stages = _validate_stage_names(tree.pop("stages"), slots)
    sections = (*_COMMON_SECTIONS, *slots, *stages)
    if unexpected := [key for key in tree if key not in sections]:
        raise StudyError(format_unknown_name(f"section of {method}'s settings:", unexpected[0], sections))
    custom_stages = {}
    custom_by_shots: dict[str, dict[str, CustomStage]] = {}
    for name in stages:
        if name not in _STANDARD_STAGES:
            custom_stages[name], custom_by_shots[name] = _resolve_custom_stage(name, tree, layers)
    _reject_unused_stages(variant, stages, custom_stages)
    unused = {name: _UNUSED_STAGE for name in _STANDARD_STAGES if name not in stages and name not in tree}
    tree |= unused
    for section in (*_COMMON_SECTIONS, *detector_type.slots):
        if section not in tree:
            raise MissingSectionError(
                f"The {recipe} recipe has no {section} for {method}'s detector; "
                f"set `{section}`, or use another recipe."
            )

    part_defaults = [table.get("parts", {}) for table in (recipe_table, study)]
    parts = {slot: resolve_part(slot, tree[slot], part_defaults, slot) for slot in slots if slot in tree}
    resolve_stage = partial(resolve_stage_parts, parts=parts, part_defaults=part_defaults, slots=slots)
    finetune, by_shots = _resolve_by_shots(
        FineTuning, "finetune", [layer.get("finetune", {}) for layer in (unused, *layers)]
    )
    resolved = {
        "parts": parts,
        "base": resolve_stage(parse_dataclass(Stage, tree["base"], "base"), "base"),
        "finetune": resolve_stage(finetune, "finetune"),
        "by_shots": {shots: resolve_stage(stage, "finetune") for shots, stage in by_shots.items()},
        "stages": stages,
        "custom_stages": {name: resolve_stage(stage, name) for name, stage in custom_stages.items()},
        "custom_by_shots": {
            name: {shots: resolve_stage(stage, name) for shots, stage in table.items()}
            for name, table in custom_by_shots.items()
            if table
        },
    }
    settings = parse_dataclass(Settings, {key: tree[key] for key in _COMMON_SECTIONS} | resolved, "")
    _validate_stage_order(settings)
    return settings


def resolve_fit_settings(method: str, recipe: str, variant: Table) -> Settings:
    """As `resolve_settings`, with the recipe's overrides for a detector that gets no base training."""
    return resolve_settings(method, recipe, {"detectors": read_recipe(recipe).get("fit", {})}, variant)


def list_recipe_methods(recipe: str) -> list[str]:
    """The methods, except adapters, whose every part has settings in the recipe or in the method."""
    table = read_recipe(recipe)
    names = []
    for name, method in get_methods().items():
        if method.is_adapter:
            continue
        detector_type = find_detector_type(method.detector)
        layers = [*_list_layers(table, detector_type), _get_method_layer(table, name), method.settings]
        layers.append(select_recipe_table(method.recipes, recipe))
        if set(detector_type.slots) <= set(chain(_METHOD_SLOTS, *layers)):
            names.append(name)
    return names


def _list_layers(source: Table, detector_type: type[FewShotDetector]) -> list[Table]:
    """The common layer, then those of the detector's registered base classes, then the detector's own."""
    common = {key: value for key, value in source.items() if key not in ("detectors", "methods", "parts")}
    kinds = [
        kind
        for ancestor in reversed(detector_type.__mro__)
        for kind, part_type in list_parts("detector").items()
        if part_type is ancestor
    ]
    return [common, *(source.get("detectors", {}).get(kind, {}) for kind in kinds)]


def _get_method_layer(source: Table, method: str) -> Table:
    layer: Table = source.get("methods", {}).get(method, {})
    return layer


def _resolve_by_shots[StageType: Stage](
    stage_type: type[StageType], name: str, layers: Sequence[Table]
) -> tuple[StageType, dict[str, StageType]]:
    """The default stage, and those of single shot counts. A later layer's setting overrides both."""
    specific = [_require_tables(layer.get("by_shots", {}), f"{name}.by_shots") for layer in layers]
    general = [{key: value for key, value in layer.items() if key != "by_shots"} for layer in layers]
    default_stage = parse_dataclass(stage_type, reduce(merge_tables, general), name)
    by_shots = {}
    for shots in dict.fromkeys(chain(*specific)):
        if not re.fullmatch("all|[1-9][0-9]*", shots):
            raise StudyError(f"`{name}.by_shots` takes shot counts, such as 10 or all, not {shots!r}.")
        tables = chain(*zip(general, (table.get(shots, {}) for table in specific), strict=True))
        by_shots[shots] = parse_dataclass(
            stage_type, reduce(merge_tables, tables), f"{name}.by_shots.{shots}"
        )
    return default_stage, by_shots


def _resolve_custom_stage(
    name: str, tree: Table, layers: Sequence[Table]
) -> tuple[CustomStage, dict[str, CustomStage]]:
    parent = tree.get("base" if tree.get(name, {}).get("data") == "base" else "finetune", {})
    defaults = {setting.name: parent[setting.name] for setting in fields(Stage) if setting.name in parent}
    return _resolve_by_shots(CustomStage, name, [defaults, *(layer.get(name, {}) for layer in layers)])


def _validate_stage_names(names: Any, slots: Sequence[str]) -> tuple[str, ...]:
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not is_list or len(set(names)) < len(names):
        raise StudyError(
            f'`stages` must be a list of distinct names, such as ["base", "finetune"], not {names!r}.'
        )
    for name in names:
        if name in (*_RESERVED_STAGE_NAMES, *slots) or not name.isidentifier():
            raise StudyError(f"`stages` cannot hold {name!r}, which is reserved or is not an identifier.")
    return tuple(names)


def _reject_unused_stages(
    variant: Table, stages: Sequence[str], custom_stages: Mapping[str, CustomStage]
) -> None:
    """A variant may configure a standard stage only if it runs, or gives a custom stage its defaults."""
    inherited = {"base" if stage.data == "base" else "finetune" for stage in custom_stages.values()}
    for name in _STANDARD_STAGES:
        # `shot_side_px` selects the shots, which prediction uses too.
        if name not in {*stages, *inherited} and variant.get(name, {}).keys() - {"shot_side_px"}:
            raise StudyError(f"`{name}` is set, but `stages` = {list(stages)} does not include it.")


def _validate_stage_order(settings: Settings) -> None:
    sources = [spec.data for spec in settings.list_stages()]
    if sources != sorted(sources):
        raise StudyError(
            f"In `stages` = {list(settings.stages)}, stages on base data must precede those on shots."
        )


def _validate_shared_layer(layer: Table) -> None:
    """Reject settings that no method would read."""
    _validate_sections(layer)
    for kind, options in _require_tables(layer.get("parts", {}), "parts").items():
        validate_settings(find_kind(kind), options, f"parts.{kind}")
    tables = [layer]
    for section, find_name in (("detectors", partial(find_part, "detector")), ("methods", find_method)):
        for name, table in _require_tables(layer.get(section, {}), section).items():
            find_name(name)
            _validate_sections(table)
            tables.append(table)
    for table, slot in product(tables, _METHOD_SLOTS):
        if "kind" in table.get(slot, {}):
            raise StudyError(f"`{slot}.kind` defines a method; put it in that method's own `settings`.")


def _validate_sections(layer: Table) -> None:
    for key, value in layer.items():
        if key not in ("other_objects", "stages") and not isinstance(value, Mapping):
            raise StudyError(
                f"The setting `{key}` needs its section, as in `aggregator.{key}` or `{key}.kind`."
            )


def _require_tables(value: Any, section: str) -> Table:
    if not isinstance(value, Mapping) or not all(isinstance(item, Mapping) for item in value.values()):
        raise StudyError(f"`{section}` must hold a table of settings for each name, not {value!r}.")
    return value
