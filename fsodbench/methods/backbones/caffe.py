"""The layers and ImageNet weights of the Caffe ResNets that both papers start from.

A Caffe block strides its first 1x1 convolution where torchvision strides the 3x3. The shapes are the same,
so weights of the other kind would load without an error and give wrong features.
"""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from fsodbench.errors import StudyError
from fsodbench.methods.backbones.downloads import handle_url_download
from fsodbench.methods.ops.backend import get_backend, get_compute_dtype
from fsodbench.methods.ops.constants import compute_once

Depth = Literal[14, 50, 101]  # 14 has one block in each stage: it is for smoke tests.
BLOCKS = {14: (1, 1, 1, 1), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
_WEIGHT_FILES = {50: "resnet50_msra-5891d200.pth", 101: "resnet101_msra-6cc46731.pth"}
_BASE_URL = "https://download.openmmlab.com/pretrain/third_party/"


class FrozenNorm(nn.Module):
    """Batch norm whose statistics and affine terms never change."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, gain: float = 1.0) -> None:
        super().__init__()
        # Parameters rather than buffers, because the papers' totals count them.
        self.weight = nn.Parameter(torch.full((channels,), gain), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(channels), requires_grad=False)
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def fold_into(self, conv: nn.Conv2d) -> tuple[Tensor, Tensor]:
        """The weight and bias of one convolution that is equal to `conv` followed by this norm."""
        dtype = (
            conv.weight.dtype if conv.weight.dtype == torch.float64 else get_compute_dtype(conv.weight.device)
        )

        def compute_affine() -> tuple[Tensor, Tensor]:
            scale = self.weight * (self.running_var + 1e-5).rsqrt()
            return scale.view(-1, 1, 1, 1), (self.bias - self.running_mean * scale).to(dtype)

        scale, bias = compute_once((self, dtype), compute_affine)
        return compute_once((conv, dtype), lambda: (conv.weight * scale).to(dtype), [conv.weight]), bias


def create_convolution(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.conv1, self.bn1 = create_convolution(inputs, width, 1), FrozenNorm(width)
        self.conv2, self.bn2 = create_convolution(width, width, 3), FrozenNorm(width)
        # The small gain keeps activations finite through 33 blocks when no weights are loaded.
        self.conv3, self.bn3 = create_convolution(width, 4 * width, 1), FrozenNorm(4 * width, gain=0.1)
        self.downsample = None
        if inputs != 4 * width:
            self.downsample = nn.ModuleList(
                [create_convolution(inputs, 4 * width, 1), FrozenNorm(4 * width, 0.7)]
            )

    def forward(self, x: Tensor) -> Tensor:
        """A block without a shortcut convolution, which is never a stage's first, may overwrite `x`."""
        y = get_backend().convolve(x, *self.bn1.fold_into(self.conv1), stride=self.stride, relu=True)
        if self.downsample is not None:
            x = get_backend().convolve(x, *self._fold_shortcut(), stride=self.stride)
        return self._apply_residual(y, x)

    def forward_pooled(self, maps: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
        """`self(pool(maps))` for a linear `pool`, with the two 1x1 convolutions moved ahead of it."""

        def compute_branch(weight: Tensor, bias: Tensor) -> Tensor:
            return pool(get_backend().convolve(maps, weight)).add_(bias.view(-1, 1, 1))

        return self._apply_residual(
            compute_branch(*self.bn1.fold_into(self.conv1)).relu_(), compute_branch(*self._fold_shortcut())
        )

    def _fold_shortcut(self) -> tuple[Tensor, Tensor]:
        assert self.downsample is not None
        conv, norm = self.downsample
        assert isinstance(conv, nn.Conv2d) and isinstance(norm, FrozenNorm)
        return norm.fold_into(conv)

    def _apply_residual(self, y: Tensor, shortcut: Tensor) -> Tensor:
        y = get_backend().convolve(y, *self.bn2.fold_into(self.conv2), relu=True)
        return get_backend().convolve_residual(y, *self.bn3.fold_into(self.conv3), shortcut)


def create_stage(inputs: int, width: int, blocks: int, stride: int) -> nn.Sequential:
    rest = (Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))
    return nn.Sequential(Bottleneck(inputs, width, stride), *rest)


def load_imagenet_weights(module: nn.Module, depth: int, weights: str) -> None:
    """Fill the stem and stages of `module`. `weights` is "pretrained", "random" or the path of a file."""
    if weights == "random":
        return
    published = _read_weights(depth, weights)
    expected_keys = [key for key in module.state_dict() if key.startswith(("conv1.", "bn1.", "layer"))]
    if missing := [key for key in expected_keys if key not in published]:
        raise StudyError(f"The weights {weights!r} are not a ResNet-{depth}'s: they lack {missing[0]}.")
    module.load_state_dict({key: published[key] for key in expected_keys}, strict=False)


@lru_cache(maxsize=1)
def _read_weights(depth: int, weights: str) -> dict[str, Tensor]:
    if weights != "pretrained":
        stored = torch.load(Path(weights).expanduser(), map_location="cpu", weights_only=True)
    elif depth not in _WEIGHT_FILES:
        raise StudyError(f'ResNet-{depth} has no ImageNet weights; set `weights = "random"`.')
    else:
        url = _BASE_URL + _WEIGHT_FILES[depth]
        with handle_url_download(url, Path(torch.hub.get_dir()) / "checkpoints"):
            stored = torch.hub.load_state_dict_from_url(
                url, map_location="cpu", check_hash=True, weights_only=True
            )
    return dict(stored.get("state_dict", stored))
