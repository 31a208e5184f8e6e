"""Tensors that are computed once, so that a step neither recomputes them nor copies them from the host."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache  # Unbounded, because a CUDA graph keeps only the address of a tensor that it reads.
def get_constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A small read-only tensor. `values` must come from a small set, such as a model's settings."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


class TensorCache:
    """Holds derived tensors, such as folded weights and anchors, for one trainer or one predictor.

    Its owner guarantees that frozen parameters do not change or, with `is_inference`, that none does.
    """

    def __init__(self, *, is_inference: bool) -> None:
        self.is_inference = is_inference
        self.entries: dict[Hashable, Any] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = _active_cache.set(self)
        try:
            yield
        finally:
            _active_cache.reset(token)


_active_cache: ContextVar[TensorCache | None] = ContextVar("tensor_cache", default=None)


def compute_once[T](key: Hashable, compute: Callable[[], T], sources: Iterable[Tensor] = ()) -> T:
    """`compute()`, from the active `TensorCache` if there is one and none of `sources` is being trained."""
    active = _active_cache.get()
    if active is None or (not active.is_inference and any(x.requires_grad for x in sources)):
        return compute()
    if key not in active.entries:
        active.entries[key] = compute()
    result: T = active.entries[key]
    return result
