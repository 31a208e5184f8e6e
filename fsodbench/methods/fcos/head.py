"""FCOS's dense head, shared by all levels and classes: it has no per-class parameter."""

import math
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from fsodbench.errors import StudyError
from fsodbench.methods.contract import Part
from fsodbench.methods.registry import register


@register("head", "towers")
class Towers(Part):
    """One tower for the logit and centerness, and one for the box, each a convolution for each of `kernels`.

    `groups = 0` leaves out group norm. Distances are exp(output) pixels, as in the AAF code, or with
    `stride_units` that many strides, which a short schedule learns sooner.
    """

    def __init__(
        self,
        channels: int,
        strides: tuple[int, ...],
        *,
        width: PositiveInt = 256,
        kernels: tuple[Literal[1, 3, 5], ...] = (3, 3, 3, 3),
        groups: NonNegativeInt = 32,
        stride_units: bool = False,
    ) -> None:
        super().__init__()
        if not kernels or (groups and width % groups):
            raise StudyError("head.kernels needs at least one size, and head.groups must divide head.width.")

        def create_tower(outputs: int, bias: list[float]) -> nn.Sequential:
            layers = nn.Sequential()
            for depth, kernel in enumerate(kernels):
                conv = nn.Conv2d(width if depth else channels, width, kernel, padding=kernel // 2)
                # Without a norm, small weights would shrink the signal at every layer.
                _initialise_conv(
                    conv, std=0.01 if groups else (2 / conv.weight[0].numel()) ** 0.5, bias=[0.0]
                )
                layers.extend(
                    [conv, *([nn.GroupNorm(groups, width)] if groups else []), nn.ReLU(inplace=True)]
                )
            return layers.append(
                _initialise_conv(nn.Conv2d(width, outputs, 3, padding=1), std=0.01, bias=bias)
            )

        self.classifier = create_tower(2, bias=[-math.log(99), 0.0])
        self.regressor = create_tower(4, bias=[0.0])
        self.scales = nn.Parameter(torch.ones(len(strides)))
        self.strides = strides
        self.units = [stride if stride_units else 1 for stride in strides]

    def classify_cells(self, maps: Tensor) -> Tensor:
        """[M, C, H, W] -> [M, HW, 2]: the class's logit, then centerness's."""
        outputs: Tensor = self.classifier(maps).flatten(2).mT.float()
        return outputs

    def regress_distances(self, maps: Tensor, level: int) -> Tensor:
        """[M, C, H, W] -> [M, HW, 4]: pixels to the left, top, right and bottom sides."""
        exponents: Tensor = self.regressor(maps).flatten(2).mT.float() * self.scales[level]
        return exponents.clamp(max=12).exp() * self.units[level]


def _initialise_conv(conv: nn.Conv2d, std: float, bias: list[float]) -> nn.Conv2d:
    assert conv.bias is not None
    nn.init.normal_(conv.weight, std=std)
    conv.bias.data[:] = torch.tensor(bias)
    return conv
