"""Models that never train, so their maps for an image can be computed once and cached."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.backbones.downloads import fetch_timm_weights
from fsodbench.methods.backbones.replicas import get_replica
from fsodbench.methods.backbones.timm_models import find_output, get_frozen_features
from fsodbench.methods.contract import ExternalModel, Images
from fsodbench.methods.ops.backend import get_backend, get_compute_dtype
from fsodbench.methods.ops.padding import stack_padded

TrunkIdentity = tuple[Any, ...]  # A trunk's type, then its constructor's arguments.


class CacheableTrunk(ExternalModel, ABC):
    """One or more frozen models, its members. The loader gives a detector their outputs instead of pixels."""

    weights: str  # "pretrained", "random" or a path.
    multiple: int  # Images whose sides round up to equal multiples of this can share a batch.
    strides: Sequence[int | None]  # Of each output; None if it is not a grid over the padded image.
    members: list[tuple[object, ...]]  # What each model's outputs depend on. Trunks may share a member.
    arguments: tuple[object, ...]  # Of the constructor.
    encodes_crops = True  # Otherwise support crops stay pixels.

    @property
    def identity(self) -> TrunkIdentity:
        return (type(self), *self.arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Implements `to`. Other trunks share the children, so they are replaced, not converted."""
        for name, child in list(self.named_children()):
            setattr(self, name, get_replica(child, fn))
        super()._apply(fn, recurse=False)  # type: ignore[no-untyped-call]
        return self

    @abstractmethod
    def forward(self, member: int, pixels: Sequence[Tensor]) -> list[Tensor]:
        """The outputs of one of `members`, for images [3, height, width] whose padded sizes are equal."""

    def compute_maps(self, images: Images) -> tuple[Tensor, ...]:
        """Each output [B, C, H, W], unless `images` already holds them."""
        if images.map_batches:
            return images.map_batches
        members = range(len(self.members))
        # Padding would change what attention sees. On a CPU, the rounding would also depend on the batch.
        if not images.is_padded and not images.extents.is_cpu:
            return tuple(x for member in members for x in self(member, images.pixels))
        outputs = [[x[0] for member in members for x in self(member, [pixels])] for pixels in images.pixels]
        return tuple(stack_padded(maps) for maps in zip(*outputs, strict=True))


def create_trunk(identity: TrunkIdentity) -> CacheableTrunk:
    trunk: CacheableTrunk = identity[0](*identity[1:])
    return trunk


def round_for_cache(maps: Tensor) -> Tensor:
    """`maps` in the cache's 16 bits, so that cached and fresh maps are the same numbers."""
    dtype = torch.bfloat16 if get_compute_dtype(maps.device) == torch.bfloat16 else torch.float16
    return maps.to(dtype, memory_format=torch.channels_last)


class Trunk(CacheableTrunk):
    """Maps same-sized images, padded to `multiple`, to the outputs of a timm model's chosen blocks or stages.

    `detail` names a convolutional model and a stride. That model's stride-8 stage becomes the first output,
    from the image resized so that it lands on a grid of that stride.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        outputs: tuple[int, ...],
        weights: str,
        multiple: int,
        detail: tuple[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.outputs = outputs
        self.weights = weights
        self.multiple = multiple
        self.detail = detail
        self._build_models("random")
        self.channels: list[int] = self.model.channels
        self.strides: list[int] = self.model.strides
        self.arguments = (name, outputs, weights, multiple, detail)
        self.members = [(name, outputs, weights, multiple)]
        if detail:
            self.members.insert(0, (*detail, weights == "random", multiple))
            self.channels = [*self.detail_model.channels, *self.channels]
            self.strides = [detail[1], *self.strides]
        for statistic in ("mean", "std"):
            values = self.model.get_buffer(statistic).to("cpu", copy=True)
            self.register_buffer(statistic, values, persistent=False)

    def _build_models(self, weights: str) -> None:
        detail_names = [self.detail[0]] if self.detail else []
        paths: dict[str, str] = {}
        if weights != "random":
            names = [self.name] * (weights == "pretrained") + detail_names
            paths = dict(zip(names, fetch_timm_weights(names), strict=True))
        is_local = weights not in ("pretrained", "random")
        path = weights if is_local else paths.get(self.name)
        self.model = get_frozen_features(self.name, self.outputs, path, verify=is_local)
        for name in detail_names:
            output = find_output(name, 8, "backbone.detail_model")
            self.detail_model = get_frozen_features(name, (output,), paths.get(name), verify=False)

    def load_pretrained(self) -> None:
        self._build_models(self.weights)
        self.to(self.mean.device)

    @torch.no_grad()
    def forward(self, member: int, pixels: Sequence[Tensor]) -> list[Tensor]:
        if len({x.shape for x in pixels}) == 1:
            normalised = list((stack_padded(pixels) - self.mean) / self.std)
        else:
            normalised = [(x - self.mean) / self.std for x in pixels]
        batch = stack_padded(normalised, self.multiple)
        with get_backend().route_operators(is_frozen=True):
            if self.detail and member == 0:
                size = [side // self.detail[1] * 8 for side in batch.shape[2:]]
                maps = self.detail_model(F.interpolate(batch, size, mode="bilinear"))
            else:
                maps = self.model(batch)
        return [round_for_cache(x) for x in maps]
