"""Each method of a study, resolved and built once, so that an invalid setting is reported before training."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from fsodbench.bench.config.study import Shots, Variant
from fsodbench.bench.engine.training_step import group_parameters
from fsodbench.bench.jobs.transfer import validate_source_model
from fsodbench.errors import StudyError
from fsodbench.methods.aggregator import get_aggregator
from fsodbench.methods.config.keys import describe_parts, describe_stage
from fsodbench.methods.config.recipes import Table
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import Settings, build_model
from fsodbench.methods.contract import FewShotDetector
from fsodbench.methods.stages import Stage, StageSpec
from fsodbench.methods.state import freeze_modules, get_cacheable_trunk, get_model_state
from fsodbench.store import make_key
from fsodbench.validation import serialise_settings


@dataclass(frozen=True)
class SettingsKeys:
    """Digests of the settings and code revisions that each job of a run reads."""

    stages: tuple[tuple[str, str], ...]  # Each stage's `data`, and its digest.
    inference: str


@dataclass(frozen=True)
class ResolvedVariant:
    label: str
    settings: Settings
    pretraining: tuple[str, ...]  # The backbone, which is part of the protocol, then any other models.
    per_class: bool
    allows_zero_shots: bool
    trunk: tuple[object, ...] | None  # The identity of its cacheable trunk.
    reseed: int
    is_deterministic: bool
    source: str | Path | None = None  # A source dataset's name, or a model file.
    _keys: dict[object, SettingsKeys] = field(default_factory=dict, repr=False, compare=False)

    def list_stages(self, shots: Shots, has_base_classes: bool) -> list[StageSpec]:
        """With a source, the base stages are on the source dataset, or a model file replaces them."""
        settings = self.settings.select_shots(shots)
        if self.source is None:
            return settings.list_stages(has_base_classes)
        skipped_data = "base" if isinstance(self.source, Path) else None
        # Mining searches the base images for the novel classes, which another domain lacks.
        return [stage for stage in settings.list_stages() if stage.data != skipped_data and not stage.mining]

    def compute_keys(self, shots: Shots, has_base_classes: bool) -> SettingsKeys:
        if (shots, has_base_classes) not in self._keys:
            settings = self.settings.select_shots(shots)
            sizes = [serialise_settings(size) for size in (settings.query, settings.support)]
            stages = self.list_stages(shots, has_base_classes)
            self._keys[shots, has_base_classes] = SettingsKeys(
                tuple((stage.data, make_key(describe_stage(stage), sizes)) for stage in stages),
                make_key(describe_parts(settings.prepare_inference().parts), sizes),
            )
        return self._keys[shots, has_base_classes]

    def derive_training_seed(self, seed: int) -> int:
        """Seeds the weights, episodes and augmentation. The shots are sampled with `seed` itself."""
        if self.is_deterministic:
            return 0
        return int(np.random.SeedSequence([seed, self.reseed]).generate_state(1)[0]) if self.reseed else seed

    def estimate_image_work(self, ways: int) -> float:
        """The work of one image's forward pass, in arbitrary units."""
        return ways / 2 if self.per_class else 1.0

    def estimate_stage_work(self, stage: Stage, class_count: int) -> float:
        ways = class_count if stage.ways == "all" else min(stage.ways, class_count)
        return 1 + 3 * stage.steps * stage.batch * self.estimate_image_work(ways)


def resolve_variant(variant: Variant, recipe: str, study_settings: Table | None) -> ResolvedVariant:
    try:
        settings = resolve_settings(variant.method, recipe, study_settings, variant.settings)
        model = _validate_models(settings)
    except StudyError as error:
        raise StudyError(
            f"{variant.label}: {error}" if variant.label not in str(error) else str(error)
        ) from None
    trunk = get_cacheable_trunk(model)
    return ResolvedVariant(
        variant.label,
        settings,
        tuple(model.list_pretraining()),
        bool((aggregator := get_aggregator(model)) and aggregator.per_class),
        model.allows_zero_shots
        and not any(stage.schedule.steps for stage in settings.list_stages() if stage.data == "shots"),
        trunk.identity if trunk else None,
        variant.reseed,
        model.is_deterministic,
    )


def assign_source(variant: ResolvedVariant, model_file: Path | None, dataset: str | None) -> ResolvedVariant:
    """`variant`, initialised from `model_file` or else, if it has a base stage, trained on `dataset`."""
    stages = variant.settings.list_stages()
    if model_file:
        try:
            validate_source_model(model_file, next(stage.parts for stage in stages if stage.data == "shots"))
        except StudyError as error:
            raise StudyError(f"{variant.label}: {error}") from None
        description = f"the model file {model_file.name}"
    elif dataset and stages[0].data == "base":
        description = f"base training on {dataset}"
    else:
        return variant
    pretraining = (*(name for name in variant.pretraining if name != "none"), description)
    return replace(variant, source=model_file or dataset, pretraining=pretraining, _keys={})


def _validate_models(settings: Settings) -> FewShotDetector:
    """Build the model of every stage, and return that of prediction."""
    describe_parts(inference_parts := settings.prepare_inference().parts)
    build_stage_model = partial(build_model, class_count=2, part_cache={})
    inference_model = build_stage_model(inference_parts)
    for shots in ("default", *settings.list_shot_overrides()):
        shapes: dict[str, object] = {}
        for stage in settings.select_shots(shots).list_stages():
            has_overrides = stage.parts["detector"]["kind"] != inference_parts["detector"]["kind"]
            has_overrides |= bool(stage.schedule.parts) or settings.parts != inference_parts
            model = build_stage_model(stage.parts) if has_overrides else inference_model
            if stage.schedule.steps and type(model).loss is FewShotDetector.loss:
                raise StudyError(
                    f"The stage {stage.name!r} needs a `loss` method; add one, or set `stages = ()`."
                )
            for name, tensor in get_model_state(model).items():
                if shapes.setdefault(name, tensor.shape) != tensor.shape:
                    raise StudyError(
                        f"The stage {stage.name!r} changes the shape of {name}, so it cannot load the "
                        "previous stage's weights; set that size outside the stage's `parts`."
                    )
            freeze_modules(model, stage.schedule.frozen)
            group_parameters(model, stage.schedule)
    return inference_model


def find_repeats(variants: Collection[ResolvedVariant]) -> dict[str, str]:
    """For each variant that differs from another in `reseed` alone, the label of that other."""
    repeats = {}
    for variant in variants:
        equivalents = [
            other
            for other in variants
            if (other.settings, other.source) == (variant.settings, variant.source)
        ]
        if (first := min(equivalents, key=lambda other: other.reseed)).reseed != variant.reseed:
            repeats[variant.label] = first.label
    return repeats
