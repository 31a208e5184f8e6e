"""Operator implementations, of which the runtime selects one for its device. All give the same results."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional as F


class Backend:
    """The default: public PyTorch operators only, which are the ones that MAC counters know."""

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1, relu: bool = False
    ) -> Tensor:
        """A square convolution, padded by half its kernel."""
        y = F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)
        return y.relu_() if relu else y

    def convolve_residual(self, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor) -> Tensor:
        """relu(shortcut + a 1x1 convolution of x). It may overwrite `shortcut`."""
        return F.conv2d(x, weight, bias).add_(shortcut).relu_()

    def route_operators(self, *, is_frozen: bool = False) -> AbstractContextManager[object]:
        """A context in which the backend also runs the products and convolutions of arbitrary modules.

        `is_frozen` promises that their weights never change.
        """
        return nullcontext()

    def apply_to_rows(self, function: Callable[[Tensor], Tensor], maps: Tensor, is_needed: Tensor) -> Tensor:
        """`function(maps)` for maps [M, C, H, W], with arbitrary finite values in unneeded rows.

        `function` must treat rows independently. This implementation skips those rows.
        """
        rows = is_needed.nonzero()[:, 0]
        if len(rows) == len(maps):
            return function(maps)
        # Selected with channels last, or the gradient comes back in the other layout and must be copied.
        outputs = function(maps.movedim(1, -1).index_select(0, rows).movedim(-1, 1))
        return outputs.new_zeros(len(maps), *outputs.shape[1:]).index_copy(0, rows, outputs)


class StaticBackend(Backend):
    """For a GPU: no shape depends on a value, so the host never waits and a step can be captured."""

    def apply_to_rows(self, function: Callable[[Tensor], Tensor], maps: Tensor, is_needed: Tensor) -> Tensor:
        return function(maps)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """The type in which products currently run, so that inputs are converted once and not by every layer."""
    is_enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else torch.float32


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    return (
        torch.autocast(device.type, enabled=False)
        if torch.amp.is_autocast_available(device.type)
        else nullcontext()
    )


_DEFAULT_BACKEND = Backend()
_active_backend = ContextVar("backend", default=_DEFAULT_BACKEND)


def get_backend() -> Backend:
    return _active_backend.get()


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    token = _active_backend.set(backend)
    try:
        yield
    finally:
        _active_backend.reset(token)
