"""Operators that change a gradient and leave the forward value unchanged."""

from torch import Tensor


def scale_gradient(x: Tensor, scale: float) -> Tensor:
    """`x`, with the gradient that flows back through it multiplied by `scale` (Qiao et al., 2021, DeFRCN)."""
    if scale == 1 or not x.requires_grad:
        return x
    return x.detach() + scale * (x - x.detach())
