"""A pyramid over a frozen trunk, narrow enough to train on a CPU.

Each level holds two kinds of channel. The first are the trunk's principal components, fixed before
training: they keep what the trunk knows about classes that base training never sees. The rest are learned,
and supply the edges and extents that the finest level needs.
"""

from collections.abc import Iterable

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.backbones.timm_models import validate_strides
from fsodbench.methods.backbones.trunk import Trunk
from fsodbench.methods.contract import Images, Pyramid
from fsodbench.methods.ops.backend import get_compute_dtype
from fsodbench.methods.ops.constants import compute_once
from fsodbench.methods.registry import register


def resample_maps(x: Tensor, stride: int, to: int) -> Tensor:
    if to >= stride:
        return F.avg_pool2d(x, to // stride) if to > stride else x
    upsampled: Tensor = F.interpolate(x, scale_factor=stride // to, mode="bilinear")
    return upsampled.to(x.dtype)


class Lateral(nn.Module):
    """One trunk output's projections onto the principal components and onto the finest learned channels."""

    mean: Tensor
    std: Tensor
    components: Tensor

    def __init__(self, channels: int, principal: int, learned: int, zoom: int) -> None:
        super().__init__()
        self.zoom = zoom
        self.learned = nn.Conv2d(channels, learned * zoom**2, 1)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("std", torch.ones(channels))
        self.register_buffer("components", torch.randn(principal, channels) / channels**0.5)

    def _fold_standardisation(self, weight: Tensor, bias: Tensor | float) -> tuple[Tensor, Tensor]:
        """The 1x1 convolution that computes weight (x - mean) / std + bias."""
        weight = weight / self.std
        return weight[..., None, None], bias - (weight * self.mean).sum(dim=1)

    def project_principal(self, x: Tensor) -> Tensor:
        def fold_components() -> list[Tensor]:
            return [tensor.to(x.dtype) for tensor in self._fold_standardisation(self.components, 0.0)]

        weight, bias = compute_once((self, x.dtype), fold_components)
        return F.conv2d(x, weight, bias)

    def project_learned(self, x: Tensor) -> Tensor:
        assert self.learned.bias is not None
        y = F.conv2d(x, *self._fold_standardisation(self.learned.weight.flatten(1), self.learned.bias))
        return F.pixel_shuffle(y, self.zoom) if self.zoom > 1 else y


@register("backbone", "frozen")
class FrozenPyramid(Backbone):
    """Any timm model, frozen. `weights` is "pretrained", "random" or the path of a file.

    `outputs` are the blocks or stages that are read, and the principal components come from the last
    `principal_outputs` of them. A component is divided by its standard deviation to the power `whitening`.
    A convolutional `detail_model` gives the learned channels finer edges than a transformer's patches have.
    """

    def __init__(
        self,
        *,
        model: str = "vit_small_patch14_dinov2.lvd142m",
        weights: str = "pretrained",
        outputs: tuple[int, ...] = (5, 11),
        strides: tuple[int, ...] = (7, 14, 28),
        principal: PositiveInt = 96,
        principal_outputs: PositiveInt = 1,
        whitening: float = 0.5,
        learned: PositiveInt = 32,
        learned_outputs: PositiveInt | None = None,
        detail_model: str | None = None,
    ) -> None:
        super().__init__()
        validate_strides(model, outputs, strides)
        self.trunk = Trunk(
            model, outputs, weights, strides[-1], (detail_model, strides[0]) if detail_model else None
        )
        if principal > sum(self.trunk.channels[-principal_outputs:]):
            raise StudyError(f"backbone.principal = {principal} is more channels than {model} has.")
        self.channels = principal + learned
        self.strides = strides
        self.principal = principal
        self.learned_outputs = learned_outputs
        self.pretraining = (
            " and ".join(filter(None, (model, detail_model))) if weights != "random" else "none"
        )
        self.principal_outputs = principal_outputs
        self.whitening = whitening
        self.laterals = nn.ModuleList(
            Lateral(channels, principal, learned, stride // strides[0])
            for channels, stride in zip(self.trunk.channels, self.trunk.strides, strict=True)
        )
        self.down = nn.ModuleList(nn.Conv2d(learned, learned, 3, padding=1) for _ in strides[1:])
        self.smooth = nn.ModuleList(nn.Conv2d(learned, learned, 3, padding=1) for _ in strides)

    def _list_sources(self, images: Images) -> list[tuple[Lateral, Tensor, int]]:
        """Each trunk output's lateral, maps [B, C, H, W] and stride."""
        dtype = get_compute_dtype(images.extents.device)
        batches = [x.to(dtype) for x in self.trunk.compute_maps(images)]
        return list(zip(self.laterals, batches, self.trunk.strides, strict=True))  # type: ignore[arg-type]

    def forward(self, images: Images) -> Pyramid:
        sources = self._list_sources(images)
        principal = [
            (lateral.project_principal(x), stride)
            for lateral, x, stride in sources[-self.principal_outputs :]
        ]
        learned = [
            _sum_maps(lateral.project_learned(x) for lateral, x, _ in sources[: self.learned_outputs]).relu()
        ]
        for down in self.down:
            learned.append(down(F.avg_pool2d(learned[-1], 2)).relu())
        for level in reversed(range(len(learned) - 1)):
            learned[level] = learned[level] + F.interpolate(learned[level + 1], scale_factor=2)
        return [
            torch.cat(
                [_sum_maps(resample_maps(x, stride, to) for x, stride in principal), smooth(detail)], dim=1
            )
            for to, detail, smooth in zip(self.strides, learned, self.smooth, strict=True)
        ]

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Images]) -> None:
        middle = self.strides[len(self.strides) // 2]
        cells = torch.cat(
            [
                torch.cat(
                    [resample_maps(x.float(), stride, middle) for _, x, stride in self._list_sources(images)],
                    dim=1,
                )
                .permute(0, 2, 3, 1)
                .flatten(0, 2)[::3]
                for images in batches
            ]
        ).double()
        mean, std = cells.mean(dim=0), cells.std(dim=0)
        principal_widths = self.trunk.channels[-self.principal_outputs :]
        # One scale for each map: scaling channel by channel would amplify those that are nearly constant.
        std = torch.cat(
            [x.square().mean().sqrt().clamp(min=1e-6).expand_as(x) for x in std.split(self.trunk.channels)]
        )
        variance, directions = torch.linalg.eigh(
            torch.cov(((cells - mean) / std)[:, -sum(principal_widths) :].T)
        )
        laterals: list[Lateral] = list(self.laterals)  # type: ignore[arg-type]
        count = len(laterals[0].components)
        variance, directions = variance.flip(0)[:count].clamp(min=1e-6), directions.flip(1)[:, :count].T
        directions *= directions.gather(1, directions.abs().argmax(dim=1, keepdim=True)).sign()
        gains = variance ** (-self.whitening / 2)
        gains /= (variance * gains**2).mean().sqrt()
        sizes = self.trunk.channels
        for lateral, centre, scale in zip(laterals, mean.split(sizes), std.split(sizes), strict=True):
            lateral.mean.copy_(centre)
            lateral.std.copy_(scale)
        parts = (directions * gains[:, None]).split(principal_widths, dim=1)
        for lateral, part in zip(laterals[-self.principal_outputs :], parts, strict=True):
            lateral.components.copy_(part)


def _sum_maps(maps: Iterable[Tensor]) -> Tensor:
    first, *rest = maps
    return sum(rest, first)
