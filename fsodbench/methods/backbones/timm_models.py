"""Any timm model as a feature extractor with exact NCHW output sizes, for inputs of any size.

What a model accepts is determined once per process, on the meta device, which computes shapes and no values.
"""

import difflib
import itertools
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.models import FeatureHookNet
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.seeding import seed_global_rng

_MARGIN_PX = 64  # More than the unpadded convolutions of the Inception models remove from each side.
_hook_lock = threading.Lock()  # `FeatureHookNet` collects its outputs on the module, which threads share.


@dataclass(frozen=True)
class InputLayout:
    """How an input is padded and split so that a model accepts it."""

    multiple: tuple[int, int]  # The height and width are padded to multiples of these.
    is_tiled: bool = False  # Whether each window of size `multiple` is a separate input.
    margin_px: int = 0  # Padding on every side, which is cropped from the outputs.


class TimmFeatures(nn.Module):
    """Maps [B, 3, H, W] to one [B, channels[i], H / strides[i], W / strides[i]] for each of `outputs`.

    H and W must be multiples of the last stride. The input is `(pixels - mean) / std`, for RGB from 0 to 255.
    The initial weights are random, or those in `weights_path`. Submodules keep timm's names.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, outputs: Sequence[int], weights_path: str | None = None) -> None:
        super().__init__()
        indices = resolve_outputs(name, outputs)
        self.layout = _require_layout(name, indices)
        network = _create_network(name, indices, weights_path)
        self.channels: list[int] = network.feature_info.channels()
        self.strides: list[int] = network.feature_info.reduction()
        # Only the children are registered, because model files store weight names without another prefix.
        vars(self)["_network"] = network
        for child_name, child in network.named_children():
            self.add_module(child_name, child)
        for statistic in ("mean", "std"):
            values = 255 * torch.tensor(network.pretrained_cfg[statistic]).view(3, 1, 1)
            self.register_buffer(statistic, values, persistent=False)

    def train(self, mode: bool = True) -> Self:
        self._network.training = mode  # type: ignore[union-attr]
        return super().train(mode)

    def forward(self, x: Tensor) -> list[Tensor]:
        batch_size, _, height, width = x.shape
        window_height, window_width = self.layout.multiple
        margin = self.layout.margin_px
        padding = (margin, margin + -width % window_width, margin, margin + -height % window_height)
        if any(padding):
            x = F.pad(x, padding)
        if self.layout.is_tiled:
            rows, columns = x.shape[2] // window_height, x.shape[3] // window_width
            # [B, 3, H, W] -> [B * rows * columns, 3, window_height, window_width]
            x = x.reshape(batch_size, 3, rows, window_height, columns, window_width)
            windows = _compute_maps(self._network, x.permute(0, 2, 4, 1, 3, 5).flatten(0, 2))
            maps = [_stitch_windows(y, rows, columns) for y in windows]
        else:
            maps = _compute_maps(self._network, x)
        cropped = []
        for y, stride in zip(maps, self.strides, strict=True):
            top = (y.shape[2] - height // stride) // 2 if margin else 0
            left = (y.shape[3] - width // stride) // 2 if margin else 0
            cropped.append(y[:, :, top : top + height // stride, left : left + width // stride])
        return cropped


def load_features(name: str, outputs: Sequence[int], weights_path: str | None, verify: bool) -> TimmFeatures:
    """A new extractor whose weights are in `weights_path`, or are random with a fixed seed.

    With `verify`, a file that lacks any of the weights is rejected; timm would leave those random.
    """
    with seed_global_rng(0):
        features = TimmFeatures(name, outputs, weights_path)
    if weights_path and verify:
        with seed_global_rng(1):
            reseeded = TimmFeatures(name, outputs, weights_path).state_dict()
        if missing := [key for key, x in features.named_parameters() if not torch.equal(x, reseeded[key])]:
            raise StudyError(
                f"backbone.weights = {weights_path!r} has no valid values for {len(missing)} parameters of "
                f"{name}, such as {missing[0]}. Use a state dict of `timm.create_model({name!r})`."
            )
    return features


@cache  # Frozen weights never change, so all the models of a process share them.
def get_frozen_features(
    name: str, outputs: tuple[int, ...], weights_path: str | None, verify: bool
) -> TimmFeatures:
    features = load_features(name, outputs, weights_path, verify)
    features.to(memory_format=torch.channels_last)
    return features.eval().requires_grad_(False)


@cache
def list_output_strides(name: str) -> tuple[int, ...]:
    """The stride of each block or stage of a model, indexed as `backbone.outputs` is."""
    if not timm.is_model(name):
        similar = difflib.get_close_matches(name.partition(".")[0], timm.list_models())
        hint = f" Similar names: {', '.join(similar)}." if similar else ""
        raise StudyError(f"timm has no model {name!r}; `timm.list_models()` lists them.{hint}")
    return tuple(info["reduction"] for info in _create_meta_network(name, (-1,)).feature_info.info)


@cache
def count_channels(name: str) -> int:
    """The width of a model's last block or stage."""
    return int(_create_meta_network(name, (-1,)).feature_info.channels()[-1])


def resolve_outputs(name: str, outputs: Sequence[int]) -> tuple[int, ...]:
    """`outputs` as non-negative indices in ascending order, which is the order of the maps."""
    strides = list_output_strides(name)
    count = len(strides)
    indices = sorted({index % count for index in outputs if -count <= index < count})
    if not indices or len(indices) != len(outputs):
        raise StudyError(
            f"backbone.outputs = {list(outputs)} does not fit {name}. Use distinct indices from 0 to "
            f"{count - 1}, whose strides are {list(strides)}."
        )
    return tuple(indices)


def find_output(name: str, stride: int, setting: str) -> int:
    """The index of the model's last output with this stride. `setting` is the one that names the model."""
    strides = list_output_strides(name)
    if stride not in strides:
        raise StudyError(
            f"{setting} = {name!r} has no output of stride {stride}, only {sorted(set(strides))}. "
            'Use a convolutional model, such as "resnet18.a1_in1k".'
        )
    return max(index for index, value in enumerate(strides) if value == stride)


def suggest_strides(output_strides: Sequence[int]) -> tuple[int, ...]:
    """Pyramid strides that span `output_strides`, or that surround a single stride."""
    finest, coarsest = min(output_strides), max(output_strides)
    if finest == coarsest:
        finest = finest if finest % 2 else finest // 2
        coarsest *= 2
    return tuple(finest << level for level in range((coarsest // finest).bit_length()))


def is_doubling(strides: Sequence[int]) -> bool:
    return bool(strides) and strides[0] > 0 and all(2 * a == b for a, b in itertools.pairwise(strides))


def validate_strides(name: str, outputs: Sequence[int], strides: Sequence[int]) -> None:
    """Raise unless `strides` double from level to level and include the stride of each of `outputs`."""
    required = [list_output_strides(name)[index] for index in resolve_outputs(name, outputs)]
    if not (is_doubling(strides) and set(required) <= set(strides)):
        raise StudyError(
            f"backbone.strides = {list(strides)} must double from level to level and include {required}, the "
            f"strides of {name}'s outputs {list(outputs)}. Use {list(suggest_strides(required))}."
        )


def _compute_maps(network: Any, x: Tensor) -> list[Tensor]:
    with _hook_lock if isinstance(network, FeatureHookNet) else nullcontext():
        maps: list[Tensor] = network(x)
    is_nhwc = getattr(network, "output_fmt", None) == "NHWC"
    return [y.permute(0, 3, 1, 2) for y in maps] if is_nhwc else maps


def _stitch_windows(maps: Tensor, rows: int, columns: int) -> Tensor:
    """[B * rows * columns, C, h, w] -> [B, C, rows * h, columns * w]"""
    return (
        maps.reshape(-1, rows, columns, *maps.shape[1:]).permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
    )


def _require_layout(name: str, outputs: tuple[int, ...]) -> InputLayout:
    if layout := _find_layout(name, outputs):
        return layout
    last_outputs = {stride: index for index, stride in enumerate(list_output_strides(name))}
    supported = []
    for index in last_outputs.values():
        with suppress(StudyError):
            supported += [index] if _find_layout(name, (index,)) else []
    hint = f"any one of backbone.outputs = {supported}" if supported else 'a model such as "convnext_tiny"'
    raise StudyError(
        f"backbone.model = {name!r} with backbone.outputs = {list(outputs)} is not supported: its maps do "
        f"not have the strides that it declares, or its forward pass branches on tensor values. Use {hint}."
    )


@cache
def _find_layout(name: str, outputs: tuple[int, ...]) -> InputLayout | None:
    """The first layout for which every map has the expected size, if there is one."""
    network = _create_meta_network(name, outputs)
    stride = max(network.feature_info.reduction())
    height, width = (side // stride * stride for side in network.pretrained_cfg["input_size"][1:])
    unchanged = InputLayout((stride, stride))
    # One cell wide, and larger than the native size. Odd cell counts expose internal downsampling.
    sizes = [(stride, 3 * stride), (height + stride, 2 * stride)]
    candidates = [
        (unchanged, sizes),
        (InputLayout((height, width)), [(height, 2 * width), (3 * height, width)]),
        (InputLayout((height, width), is_tiled=True), [(height, width)]),
        (replace(unchanged, margin_px=_MARGIN_PX), sizes),
    ]
    for layout, probe_sizes in candidates:
        with suppress(Exception):  # Models reject a size with assertions, and with errors of any operator.
            if all(_has_expected_shapes(network, size, layout.margin_px) for size in probe_sizes):
                return layout
    return None


@torch.no_grad()
def _has_expected_shapes(network: Any, size: tuple[int, int], margin_px: int) -> bool:
    x = torch.empty(2, 3, *(side + 2 * margin_px for side in size), device="meta")
    info = network.feature_info
    return all(
        y.shape[:2] == (2, channels)
        and all(
            side <= cells * stride <= side + 2 * margin_px
            for cells, side in zip(y.shape[2:], size, strict=True)
        )
        for y, channels, stride in zip(
            _compute_maps(network, x), info.channels(), info.reduction(), strict=True
        )
    )


@cache
def _has_dynamic_size(name: str) -> bool:
    # Feature wrappers hide the attribute, so the classifier is inspected. `_create_network` reports errors.
    with suppress(Exception), seed_global_rng(0), torch.device("meta"):
        return hasattr(timm.create_model(name), "dynamic_img_size")
    return False


def _create_meta_network(name: str, outputs: tuple[int, ...]) -> Any:
    # Seeded, so that the caller's random state does not depend on which results are already cached.
    with seed_global_rng(0), torch.device("meta"):
        return _create_network(name, outputs, None).eval()


def _create_network(name: str, outputs: tuple[int, ...], weights_path: str | None) -> Any:
    options: dict[str, Any] = {"features_only": True, "out_indices": outputs}
    if _has_dynamic_size(name):
        options["dynamic_img_size"] = True
    if weights_path:
        # timm's custom loaders read the original JAX files, and not their conversions on the Hub.
        overlay = {"file": str(Path(weights_path).expanduser()), "custom_load": weights_path.endswith(".npz")}
        options["pretrained_cfg_overlay"] = overlay
    try:
        return timm.create_model(name, pretrained=bool(weights_path), **options)
    except Exception as error:  # Each model's checkpoint filter fails differently on another model's file.
        if weights_path:
            raise StudyError(
                f"timm cannot load {weights_path} into {name} ({error}). backbone.weights must be "
                f'"pretrained", "random" or a state dict of `timm.create_model({name!r})`.'
            ) from error
        tagged_names = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*"))
        raise StudyError(
            f"timm cannot build {name!r} with `features_only` and outputs {list(outputs)} ({error}). "
            f"Change backbone.outputs or backbone.model; its pretrained names are: {tagged_names or 'none'}."
        ) from error
