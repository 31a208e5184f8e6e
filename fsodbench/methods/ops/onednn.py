"""The CPU backend, and the only module that calls PyTorch's private oneDNN operators.

In float32, PyTorch gives products and 1x1 convolutions to a BLAS library, which on some processors runs at
half the speed of oneDNN. Where no gradient is needed they go to oneDNN, with the ReLU and the residual
sum fused in, and wide 3x3 convolutions go to Winograd's algorithm. Attention uses the same library, in
bfloat16 too unless the processor has AMX.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fsodbench.methods.ops import winograd
from fsodbench.methods.ops.backend import Backend, get_compute_dtype, needs_gradient

# Below these sizes, preparing the faster operator costs more than it saves.
_MIN_ROWS = 32
_MIN_MACS = 2**23
_MIN_WINOGRAD_CHANNELS = 128
_MIN_WINOGRAD_CELLS = 784
_MIN_KEYS = 256
_QUERIES_PER_CHUNK = 1024
_PACKING_ROWS = 256  # A hint for the layout of a packed weight, which then serves any number of rows.
_OPERATORS = (
    "_linear_pointwise",
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_reorder_linear_weight",
)
_packed_weights = WeakTensorKeyDictionary()


@cache
def is_available() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS)
    )


@cache
def has_native_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


class OneDnnBackend(Backend):
    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1, relu: bool = False
    ) -> Tensor:
        if not _is_float32_inference(x, weight, bias):
            return super().convolve(x, weight, bias, stride=stride, relu=relu)
        return _convolve(x, weight, bias, stride, relu)

    def convolve_residual(self, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor) -> Tensor:
        is_channels_last = shortcut.is_contiguous(memory_format=torch.channels_last)
        if not (is_channels_last and _is_float32_inference(x, weight, bias, shortcut)):
            return super().convolve_residual(x, weight, bias, shortcut)
        y: Tensor = torch.ops.mkldnn._convolution_pointwise_.binary(
            shortcut, x, weight, bias, [0, 0], [1, 1], [1, 1], 1, "add", 1.0, "relu", [], ""
        )
        return y

    def route_operators(self, *, is_frozen: bool = False) -> AbstractContextManager[object]:
        return _Router(is_frozen) if is_frozen or not torch.is_autocast_enabled("cpu") else nullcontext()


class _Router(TorchFunctionMode):
    def __init__(self, is_frozen: bool) -> None:
        super().__init__()
        self._is_frozen = is_frozen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is F.scaled_dot_product_attention
            and self._is_frozen
            and _can_route_attention(args, kwargs or {})
        ):
            return _compute_attention(*args)
        if kwargs:
            return func(*args, **kwargs)
        if func is F.linear and _is_large_product(*args[:2]):
            if self._is_frozen and (_is_float32_inference(*args) or _is_bfloat16_inference(*args)):
                return _apply_packed_linear(*args)
            if _is_float32_inference(*args):
                return _apply_linear(*args)
        elif func is Tensor.matmul and _is_large_product(*args) and _is_float32_inference(*args):
            return _apply_linear(args[0], args[1].T)
        elif func is F.conv2d and len(args) == 7 and args[0].ndim == 4 and _is_float32_inference(*args[:3]):
            kernel = args[1].shape[-1]
            if args[1].shape[-2] == kernel and args[3:] == ((1, 1), (kernel // 2,) * 2, (1, 1), 1):
                return _convolve(*args[:3])
        return func(*args)


def _is_float32_inference(*operands: Tensor | None) -> bool:
    tensors = [x for x in operands if x is not None]
    return (
        not torch.is_autocast_enabled("cpu")
        and all(x.is_cpu and x.dtype == torch.float32 and x.numel() for x in tensors)
        and not needs_gradient(*tensors)
    )


def _is_bfloat16_inference(*operands: Tensor | None) -> bool:
    return (
        has_native_bfloat16()
        and get_compute_dtype(torch.device("cpu")) == torch.bfloat16
        and all(x is None or (x.is_cpu and not x.requires_grad) for x in operands)
    )


def _is_large_product(x: Tensor, weight: Tensor) -> bool:
    row_count = x.shape[:-1].numel()
    return weight.ndim == 2 and row_count >= _MIN_ROWS and row_count * weight.numel() >= _MIN_MACS


def _can_route_attention(args: Any, options: dict[str, Any]) -> bool:
    """Only unmasked attention of [B, heads, T, d] with default options."""
    if len(args) != 3 or any(isinstance(x, Tensor) or x for x in options.values()):
        return False
    is_bfloat16 = all(x.dtype == torch.bfloat16 for x in args) and _is_bfloat16_inference(*args)
    is_faster = _is_float32_inference(*args) or (is_bfloat16 and not torch.cpu._is_amx_tile_supported())
    return is_faster and args[1].ndim == 4 and args[1].shape[2] >= _MIN_KEYS


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, "none", [], "")
    return y


def _apply_packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Converts `weight` to the type and layout of the product once, and not for every image."""
    dtype = get_compute_dtype(x.device)
    packed = _packed_weights.setdefault(weight, {})
    if dtype not in packed:
        packed[dtype] = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), _PACKING_ROWS)
    return _apply_linear(x.to(dtype), packed[dtype], None if bias is None else bias.to(dtype))


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, relu: bool = False) -> Tensor:
    kernel = weight.shape[-1]
    if (
        (kernel, stride) == (3, 1)
        and min(weight.shape[:2]) >= _MIN_WINOGRAD_CHANNELS
        and x[:, 0].numel() >= _MIN_WINOGRAD_CELLS
        and min(x.shape[2:]) >= 7
    ):
        y = winograd.convolve_3x3(x, weight, _apply_linear)
        y = y if bias is None else y.add_(bias.view(-1, 1, 1))
        return y.relu_() if relu else y
    geometry = ([kernel // 2] * 2, [stride] * 2, [1, 1], 1)
    fused: Tensor = torch.ops.mkldnn._convolution_pointwise(
        x, weight, bias, *geometry, "relu" if relu else "none", [], ""
    )
    return fused


def _compute_attention(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Scaled dot-product attention of [B, heads, T, d], one head at a time."""
    keys = keys - keys.mean(dim=2, keepdim=True)  # The softmax is the same, and smaller logits round better.
    heads = (x.flatten(0, 1).contiguous() for x in (query * query.shape[-1] ** -0.5, keys, values.mT))
    outputs = [
        _apply_linear(_apply_linear(rows, head_keys).softmax(dim=-1), head_values)
        for head_query, head_keys, head_values in zip(*heads, strict=True)
        for rows in head_query.split(_QUERIES_PER_CHUNK)
    ]
    return torch.cat(outputs).view(*query.shape[:3], -1)
