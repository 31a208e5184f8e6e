"""The complete settings of one method, its list of stages, and the model that they describe."""

from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import torch

from fsodbench.data.sampling.training_sets import OtherObjects
from fsodbench.data.transforms.crops import Cropping
from fsodbench.data.transforms.resize import QuerySize
from fsodbench.errors import StudyError
from fsodbench.methods.config.parts import find_detector_type, select_base_stage_detector
from fsodbench.methods.config.recipes import merge_tables
from fsodbench.methods.contract import FewShotDetector, Part
from fsodbench.methods.registry import find_part
from fsodbench.methods.seeding import seed_global_rng
from fsodbench.methods.stages import CustomStage, FineTuning, PartSettings, Stage, StageSpec
from fsodbench.validation import validate_settings

RESCORER_SLOT = "rescorer"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Field names are user-facing setting names, and model files store them."""

    parts: PartSettings
    query: QuerySize
    support: Cropping
    base: Stage
    finetune: FineTuning
    other_objects: OtherObjects
    by_shots: dict[str, FineTuning] = field(default_factory=dict)
    stages: tuple[str, ...] = ("base", "finetune")
    custom_stages: dict[str, CustomStage] = field(default_factory=dict)
    custom_by_shots: dict[str, dict[str, CustomStage]] = field(default_factory=dict)  # By stage, then shots.

    def select_shots(self, shots: int | str) -> Self:
        finetune = self.by_shots.get(str(shots), self.finetune)
        custom_stages = {
            name: self.custom_by_shots.get(name, {}).get(str(shots), stage)
            for name, stage in self.custom_stages.items()
        }
        return replace(self, finetune=finetune, custom_stages=custom_stages, by_shots={}, custom_by_shots={})

    def list_shot_overrides(self) -> list[str]:
        """The shot counts for which any stage has settings of its own."""
        return list(dict.fromkeys(chain(self.by_shots, *self.custom_by_shots.values())))

    def list_stages(self, has_base_classes: bool = True) -> list[StageSpec]:
        """The stages in order. The last one is always on the shots, with 0 steps if it only adds classes."""
        specs = []
        for name in self.stages:
            if name == "finetune":
                specs += self._list_finetune_stages(has_base_classes)
            elif name == "base":
                specs.append(self._specify_stage(name, "base", self.base))
            else:
                specs.append(
                    self._specify_stage(name, self.custom_stages[name].data, self.custom_stages[name])
                )
        if not specs or specs[-1].data == "base":
            parts = specs[-1].schedule.parts if specs else {}
            specs.append(self._specify_stage("adapt", "shots", Stage(steps=0, lr=1.0, parts=parts)))
        return [spec for spec in specs if has_base_classes or spec.data != "base"]

    def list_part_kinds(self) -> set[tuple[str, str]]:
        """The slot and kind of every part that any stage, or prediction, builds."""
        stages = [self.base, self.finetune, *self.by_shots.values(), *self.custom_stages.values()]
        stages += [stage for table in self.custom_by_shots.values() for stage in table.values()]
        tables = (self.parts, *(stage.parts for stage in stages))
        return {(slot, part["kind"]) for table in tables for slot, part in table.items() if "kind" in part}

    def prepare_inference(self) -> Self:
        """These settings with the parts of the last stage, including what only prediction reads."""
        return replace(self, parts=merge_tables(self.parts, self.list_stages()[-1].schedule.parts))

    def _list_finetune_stages(self, has_base_classes: bool) -> list[StageSpec]:
        spec = self._specify_stage("finetune", "shots", self.finetune)
        # Without base classes the initial weights are random, so there is nothing to interpolate towards.
        specs = [replace(spec, interpolation_weight=self.finetune.rewind * has_base_classes)]
        if (mining := self.finetune.mining) and has_base_classes:
            # Close-ups show only shots, so this stage uses whole images. Its search is a prediction.
            schedule = replace(spec.schedule, steps=mining.steps, lr=mining.lr, closeups=None)
            parts = merge_tables(self.parts, schedule.parts)
            specs.append(replace(spec, name="mining", schedule=schedule, parts=parts, mining=mining))
        return specs

    def _specify_stage(self, name: str, data: Any, stage: Stage) -> StageSpec:
        """Settings that the stage does not read are removed, so they cannot affect it or its job key."""
        parts = {}
        merged = merge_tables(self.parts, stage.parts)
        if data == "base":
            merged["detector"] = select_base_stage_detector(merged["detector"])
        for slot, settings in merged.items():
            # Not inherited: a subclass may read these settings in training.
            declared = vars(find_part(slot, settings["kind"]))
            unread = [*declared.get("inference_settings", ())]
            unread += declared.get("finetune_settings", ()) if data == "base" else ()
            parts[slot] = {key: value for key, value in settings.items() if key not in unread}
        parts.pop(RESCORER_SLOT, None)
        schedule = Stage(**{setting.name: getattr(stage, setting.name) for setting in fields(Stage)})
        return StageSpec(name=name, data=data, schedule=schedule, parts=parts)


def build_model(
    parts: PartSettings, class_count: int, seed: int = 0, part_cache: dict[object, Part] | None = None
) -> FewShotDetector:
    """A model with seeded random weights. Nothing is downloaded until `load_pretrained`.

    Models that are built with one `part_cache` share their equal parts, so they suit validation only.
    """
    detector_type = find_detector_type(parts["detector"]["kind"])

    def make_part(slot: str, *context: Any) -> Any:
        if slot not in parts:
            if slot in (*detector_type.optional_slots, RESCORER_SLOT):
                return None
            raise StudyError(f"`assemble` makes {slot!r}, which is not in {detector_type.__name__}.slots.")
        options = dict(parts[slot])
        part_type = find_part(slot, options.pop("kind"))
        create_part = partial(part_type, *context, **validate_settings(part_type, options, slot))
        if part_cache is None:
            return create_part()
        key = (slot, repr(parts[slot]), *(x if isinstance(x, Part) else repr(x) for x in context))
        if key not in part_cache:
            part_cache[key] = create_part()
        return part_cache[key]

    with seed_global_rng(seed):
        model: FewShotDetector = detector_type.assemble(make_part, class_count)
        model.rescorer = make_part(RESCORER_SLOT)
    return model.to(memory_format=torch.channels_last)
