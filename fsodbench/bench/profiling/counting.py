"""Counting the multiply-accumulates of a model's detection, with fvcore, as a cross-check."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsodbench.errors import UserError
from fsodbench.methods.contract import Boxes

__all__ = ["count_fvcore_macs"]


def _import_flop_count_analysis() -> Any:
    """On import fvcore compiles two losses with `torch.jit.script`, which torch 2.16 has removed.

    Its counter does not use them, so they stay uncompiled. `torch.jit` is restored after the import.
    """
    from unittest.mock import patch

    try:
        with warnings.catch_warnings(action="ignore"), patch("torch.jit.script", lambda f: f, create=True):
            from fvcore.nn import FlopCountAnalysis
    except ImportError:
        raise UserError('--cross-check needs fvcore: pip install "fsodbench[cross-check]".') from None
    return FlopCountAnalysis


def count_fvcore_macs(detect: Callable[[], Sequence[Boxes]], model: nn.Module) -> int:
    """fvcore's count of the convolutions and products in a model's detection.

    It misses fused attention, and the repeats of a product whose left side is broadcast.
    """

    class TracedDetection(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self) -> tuple[Tensor, Tensor]:
            detections = detect()[0]
            return detections.boxes, detections.scores

    analysis = _import_flop_count_analysis()(TracedDetection(), ()).tracer_warnings("none")
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    with torch.no_grad():
        by_operator = analysis.by_operator()
    return int(
        sum(by_operator[name] for name in ("conv", "linear", "matmul", "mm", "addmm", "bmm", "einsum"))
    )
