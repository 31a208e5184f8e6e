"""Detecting what a CUDA graph cannot replay: waits for the device, and state that lives on the host."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_VALUE_DEPENDENT_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_INDEXING_OPERATORS = ("index", "index_put", "index_put_", "_index_put_impl_")


class CaptureError(RuntimeError):
    """A function cannot be captured. The message completes the sentence "It runs eagerly because ..."."""


class RejectHostSync(TorchDispatchMode):
    """Raises `CaptureError` before any operator that waits for the device or that reads host memory."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_host_sync(func, args, kwargs or {}):
            raise CaptureError(f"the operator {func} makes the host wait for the device")
        return func(*args, **(kwargs or {}))


def is_host_sync(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call would synchronise a GPU with the host, or copy from host memory."""
    name = operator.overloadpacket.__name__
    if name in _INDEXING_OPERATORS:
        return any(x is not None and (x.dtype == torch.bool or x.device != args[0].device) for x in args[1])
    if name == "copy_":
        return bool(args[0].device.type != args[1].device.type)
    if name == "_to_copy":
        return bool((kwargs.get("device") or args[0].device).type != args[0].device.type)
    is_from_python_values = name == "lift_fresh" and args[0].ndim > 0
    return is_from_python_values or any(tag in operator.tags for tag in _VALUE_DEPENDENT_TAGS)


def snapshot_host_state(model: nn.Module) -> dict[str, object]:
    """Values that differ after a call only if it changes Python state, which a graph would freeze."""
    state: dict[str, object] = {
        "Python's random state": random.getstate(),
        "NumPy's random state": repr(np.random.get_state()),  # noqa: NPY002  (the legacy global generator)
    }
    for prefix, module in model.named_modules(prefix="model"):
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            state[f"{prefix}.{name}"] = _summarise_value(value)
    return state


def _summarise_value(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, list | dict | set):
        return len(value)
    return value if isinstance(value, int | float | str) else id(value)
