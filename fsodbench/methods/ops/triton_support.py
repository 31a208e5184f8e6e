"""Whether the Triton kernels can run. Otherwise operators use their CPU algorithms, which synchronise."""

import logging
import threading
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_lock = threading.Lock()


def load_triton_kernels(like: Tensor) -> Any:
    """The module `triton_kernels` if it can run on the device of `like`, else None."""
    if not like.is_cuda:
        return None
    with _lock:
        return _import_kernels(like.device)


@cache
def _import_kernels(device: torch.device) -> Any:
    try:
        kernels = import_module("fsodbench.methods.ops.triton_kernels")
        # Compiling needs a C compiler and a supported card, and fails with many types of exception.
        indices = torch.zeros(1, 16, dtype=torch.long, device=device)
        kernels.launch_nms(
            torch.zeros(1, 16, 4, device=device), indices.float(), indices, 0.5, indices.clone()
        )
    except Exception as error:
        logging.getLogger("fsodbench").warning(
            "Triton cannot run on %s, so NMS and RoIAlign are slower: %s", device, error
        )
        return None
    return kernels
