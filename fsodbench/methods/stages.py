"""The settings of a training stage. A method declares its stages; the runner owns the loop."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from fsodbench.data.sampling.episodes import Sampling
from fsodbench.data.sampling.mining import Mining

PartSettings = dict[str, dict[str, Any]]  # By slot: `kind`, and that part's keyword arguments.


@dataclass(frozen=True, kw_only=True)
class Stage(Sampling):
    steps: NonNegativeInt
    lr: PositiveFloat
    optimiser: Literal["sgd", "adamw"] = "sgd"  # SGD has momentum 0.9.
    weight_decay: NonNegativeFloat = 1e-4
    biases: Literal["alike", "no_decay", "double_lr_no_decay"] = "alike"
    clip_norm: PositiveFloat | None = None
    warmup_steps: NonNegativeInt = 0
    warmup: Literal["linear", "one_third"] = "linear"
    drops: tuple[NonNegativeInt, ...] = ()  # Milestones: steps at which `drop_factor` multiplies the rate.
    drop_factor: PositiveFloat = 0.1
    cosine: bool = False
    frozen: tuple[str, ...] = ()  # Module names, such as "backbone" or "rpn.conv".
    # Learning-rate multipliers by module name. The longest matching name applies.
    lr_scales: dict[str, PositiveFloat] = field(default_factory=dict, hash=False)
    # Overrides of part settings. Prediction uses those of the last stage.
    parts: PartSettings = field(default_factory=dict, hash=False)

    def compute_lr_factor(self, step: int) -> float:
        factor = self.drop_factor ** sum(step >= milestone for milestone in self.drops)
        if self.cosine:
            factor *= (1 + math.cos(math.pi * step / self.steps)) / 2
        if step < self.warmup_steps:
            factor *= 0.001 + 0.999 * step / self.warmup_steps if self.warmup == "linear" else 1 / 3
        return factor


@dataclass(frozen=True, kw_only=True)
class FineTuning(Stage):
    shot_side_px: tuple[NonNegativeFloat, PositiveFloat] | None = None  # Draw shots from one size bin.
    # After the stage, weights are interpolated by this fraction towards their initial values.
    rewind: Annotated[float, Field(ge=0, le=1)] = 0.0
    mining: Mining | None = None


@dataclass(frozen=True, kw_only=True)
class CustomStage(Stage):
    """A stage other than `base` and `finetune`. Its defaults are those of the one with the same `data`."""

    data: Literal["base", "shots"] = "shots"


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    """One resolved stage: everything that it reads, except its data and its seed."""

    name: str
    data: Literal["base", "shots"]
    schedule: Stage
    parts: PartSettings
    interpolation_weight: float = 0.0  # `finetune.rewind`
    mining: Mining | None = None  # If set, pseudo-labels from the base images are added to the shots.
    is_partly_labelled: bool = (
        False  # Of its data: images may hold unlabelled objects. Set for `start_stage`.
    )
