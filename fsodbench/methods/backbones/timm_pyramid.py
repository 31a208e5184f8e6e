"""A trained timm model under a feature pyramid (Lin et al., 2017).

A level whose stride the model lacks is resampled from the nearest output, as in ViTDet (Li et al., 2022).
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import timm
from pydantic import PositiveInt
from timm.layers.drop import DropPath
from timm.layers.norm import LayerNorm2d
from torch import nn
from torchvision.ops import FeaturePyramidNetwork

from fsodbench.errors import StudyError
from fsodbench.methods.backbones import timm_models
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.backbones.downloads import fetch_timm_weights
from fsodbench.methods.contract import Images, Pyramid
from fsodbench.methods.registry import register


@register("backbone", "timm")
class TimmPyramid(Backbone):
    """Any timm model, trained, as the submodule `body`. `weights` is "pretrained", "random" or a file's path.

    `outputs` are the blocks or stages that are read, and `strides` are those of the levels. Either one is
    derived from the other, and without both the levels are the model's three coarsest strides.
    """

    def __init__(
        self,
        *,
        model: str = "resnet50.a1_in1k",
        weights: str = "pretrained",
        outputs: tuple[int, ...] | None = None,
        strides: tuple[int, ...] | None = None,
        channels: PositiveInt = 256,
        freeze_batch_norm: bool = True,
    ) -> None:
        super().__init__()
        self.model_name = model
        self.weights = weights
        self.channels = channels
        self.freeze_batch_norm = freeze_batch_norm
        self.strides, level_outputs = _assign_levels(model, outputs, strides)
        self.outputs = tuple(sorted(set(level_outputs)))
        self.body = timm_models.TimmFeatures(model, self.outputs)
        self.pretraining = _describe_weights(model, weights)
        self.map_indices = [self.outputs.index(output) for output in level_outputs]
        resamplers, widths = zip(
            *(
                _build_resampler(self.body.channels[index], self.body.strides[index], stride)
                for index, stride in zip(self.map_indices, self.strides, strict=True)
            ),
            strict=True,
        )
        self.resamplers = nn.ModuleList(resamplers)
        self.fpn = FeaturePyramidNetwork(list(widths), channels)
        self.train()

    def load_pretrained(self) -> None:
        if self.weights != "random":
            is_local = self.weights != "pretrained"
            path = self.weights if is_local else fetch_timm_weights([self.model_name])[0]
            loaded = timm_models.load_features(self.model_name, self.outputs, path, verify=is_local)
            self.body.load_state_dict(loaded.state_dict())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Not `body.eval()`: in that mode some models cache attention biases, which then get no gradient.
        for module in self.body.modules():
            has_statistics = getattr(module, "track_running_stats", False)
            # Stochastic layers would make an image's features depend on its position in the batch.
            if isinstance(module, DropPath | nn.Dropout) or (has_statistics and self.freeze_batch_norm):
                module.eval()
        return self

    def forward(self, images: Images) -> Pyramid:
        mean, std = self.body.mean, self.body.std
        multiple = max(self.strides[-1], self.body.strides[-1])
        maps = self.body(images.transform_pixels(lambda x: (x - mean) / std, multiple))
        levels = OrderedDict(
            (str(stride), resampler(maps[index]))
            for stride, resampler, index in zip(self.strides, self.resamplers, self.map_indices, strict=True)
        )
        return list(self.fpn(levels).values())


def _assign_levels(
    model: str, outputs: Sequence[int] | None, strides: tuple[int, ...] | None
) -> tuple[tuple[int, ...], list[int]]:
    """The stride of each level, and the index of the model output that it reads."""
    all_strides = timm_models.list_output_strides(model)
    indices = range(len(all_strides)) if outputs is None else timm_models.resolve_outputs(model, outputs)
    available = sorted({all_strides[index] for index in indices})
    suggested = timm_models.suggest_strides(available[-3:] if outputs is None else available)
    strides = suggested if strides is None else strides
    if not (timm_models.is_doubling(strides) and set(strides) & set(available)):
        raise StudyError(
            f"backbone.strides = {list(strides)} must double from level to level and include one of "
            f"{available}, the strides of {model}'s outputs. Use {list(suggested)}."
        )
    if outputs is not None and len(available) == 1 and len(indices) == len(strides):
        return strides, list(indices)  # One block of a plain transformer for each level.
    level_outputs = [
        min(reversed(indices), key=lambda index: abs(math.log2(all_strides[index] / stride)))
        for stride in strides
    ]
    if outputs is not None and (unread := sorted(set(indices) - set(level_outputs))):
        raise StudyError(
            f"No level of backbone.strides = {list(strides)} reads {unread} of backbone.outputs = "
            f"{list(outputs)}. Use backbone.outputs = {sorted(set(level_outputs))}, or one level per output."
        )
    return strides, level_outputs


def _build_resampler(channels: int, stride: int, level_stride: int) -> tuple[nn.Module, int]:
    """A module that takes a map from `stride` to `level_stride`, and its number of output channels."""
    # Intermediate outputs precede the model's final norm, so their scales differ by orders of magnitude.
    layers: list[nn.Module] = [LayerNorm2d(channels)]
    if level_stride > stride:
        layers.append(nn.MaxPool2d(level_stride // stride))
    for doubling in range((stride // level_stride).bit_length() - 1):
        if doubling:
            layers += [LayerNorm2d(channels), nn.GELU()]
        layers.append(nn.ConvTranspose2d(channels, channels // 2, 2, stride=2))
        channels //= 2
    return nn.Sequential(*layers), channels


def _describe_weights(model: str, weights: str) -> str:
    """The name that results are grouped by: timm's name with its tag, or the file's name."""
    if weights == "random":
        return "none"
    architecture = model.partition(".")[0]
    if weights != "pretrained":
        return f"{architecture} ({Path(weights).name})"
    config = timm.models.get_pretrained_cfg(model)
    return f"{architecture}.{config.tag}" if config and config.tag else model
