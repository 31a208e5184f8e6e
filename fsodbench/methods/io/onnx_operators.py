"""Standard ONNX for fsodbench's own operators, and for those that torch's exporter lacks."""

from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from onnxscript import ir, opset20
from torch import Tensor

import fsodbench.methods.ops.nms  # noqa: F401  (registers `select_boxes`)

op: Any = opset20  # Its annotations are for scripted functions, and reject the values of tracing.
OPSET_VERSION = 20
_PADDING_LEVEL = 114  # A mid grey, near the mean by which backbones normalise.


@torch.library.custom_op("fsodbench::letterbox", mutates_args=())
def letterbox(image: Tensor, height: int, width: int, antialias: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Resize `image` [H, W, 3] to fit `height` and `width`, and pad it at the right and bottom.

    Returns the pixels [1, 3, height, width], and the width and height [1, 2] after and before resizing.
    """
    raise NotImplementedError("`letterbox` runs only in an ONNX graph.")


@letterbox.register_fake
def _allocate_outputs(image: Tensor, height: int, width: int, antialias: bool) -> tuple[Tensor, ...]:
    shapes = ((1, 3, height, width), (1, 2), (1, 2))
    return tuple(image.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _create_constant(values: Any, dtype: type = np.int64) -> Any:
    return op.Constant(value=ir.tensor(np.array(values, dtype)))


def _translate_letterbox(image: Any, height: int, width: int, antialias: bool) -> tuple[Any, Any, Any]:
    original = op.Cast(op.Shape(image, end=2), to=TensorProto.FLOAT)
    canvas = _create_constant([height, width], np.float32)
    # The canvas's sides were rounded. With this margin, an image of its aspect ratio fills both of them.
    scale = op.ReduceMin(op.Div(op.Add(canvas, _create_constant(0.499, np.float32)), original))
    resized = op.Max(op.Round(op.Mul(original, scale)), _create_constant(1, np.float32))
    sides = op.Cast(resized, to=TensorProto.INT64)
    pixels = op.Cast(
        op.Unsqueeze(op.Transpose(image, perm=[2, 0, 1]), _create_constant([0])), to=TensorProto.FLOAT
    )
    pixels = op.Resize(
        pixels,
        None,
        None,
        op.Concat(_create_constant([1, 3]), sides, axis=0),
        mode="linear",
        antialias=int(antialias),
        exclude_outside=int(antialias),
    )
    padding = op.Concat(_create_constant([0] * 6), op.Sub(_create_constant([height, width]), sides), axis=0)
    pixels = op.Pad(op.Round(pixels), padding, _create_constant(_PADDING_LEVEL, np.float32))
    extents, original_extents = (op.Gather(x, _create_constant([[1, 0]])) for x in (resized, original))
    return op.Reshape(pixels, _create_constant([1, 3, height, width])), extents, original_extents


def _translate_select_boxes(boxes: Any, scores: Any, groups: Any, max_iou: float, limit: int) -> Any:
    last_axis = _create_constant([-1])
    if groups is not None:  # Each group is translated, so that boxes of different groups are disjoint.
        span = op.Add(op.Sub(op.ReduceMax(boxes), op.ReduceMin(boxes)), _create_constant(1, np.float32))
        boxes = op.Add(boxes, op.Mul(op.Unsqueeze(op.Cast(groups, to=TensorProto.FLOAT), last_axis), span))
    rows = []
    for image in range(scores.shape[0]):
        selected = op.NonMaxSuppression(
            op.Gather(boxes, _create_constant([image])),
            op.Gather(scores, _create_constant([[image]])),
            _create_constant([limit]),
            _create_constant([max_iou], np.float32),
            _create_constant([np.finfo(np.float32).min], np.float32),  # Excludes the padding rows' -inf.
        )
        indices = op.Gather(selected, _create_constant(2), axis=1)
        padded = op.Concat(indices, _create_constant([-1] * limit), axis=0)
        rows.append(op.Gather(padded, _create_constant([range(limit)])))
    return op.Concat(*rows, axis=0)


def _translate_stable_sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK orders equal values by index, so it is stable."""
    length = op.Gather(op.Shape(x), _create_constant([dim]))
    return op.TopK(x, length, axis=dim, largest=int(descending))


def _translate_matmul(first: Any, second: Any) -> Any:
    """A vector becomes a matrix: ONNX Runtime 1.32 miscomputes its product with a transposed tensor."""
    new_axes = [axis for axis, operand in ((-2, first), (-1, second)) if len(operand.shape) == 1]
    first, second = (
        op.Unsqueeze(operand, _create_constant([axis])) if axis in new_axes else operand
        for axis, operand in ((-2, first), (-1, second))
    )
    product = op.MatMul(first, second)
    return op.Squeeze(product, _create_constant(new_axes)) if new_axes else product


def build_translation_table() -> dict[Any, Any]:
    """The `custom_translation_table` of `torch.onnx.export`."""
    return {
        torch.ops.fsodbench.letterbox.default: _translate_letterbox,
        torch.ops.fsodbench.select_boxes.default: _translate_select_boxes,
        torch.ops.aten.matmul.default: _translate_matmul,
        torch.ops.aten.mv.default: _translate_matmul,
        torch.ops.aten.sort.stable: _translate_stable_sort,
    }
