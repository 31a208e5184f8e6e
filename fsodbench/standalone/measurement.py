"""Measuring a call into a torch model: multiply-accumulates, memory and time. It needs torch 2.1."""

from __future__ import annotations

import ctypes
import math
import platform
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.flop_counter import FlopCounterMode

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _count_attention_flops(
    query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any
) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


# torch counts fused attention on a CPU as zero, which would hide a third of DINOv2's work.
_CPU_ATTENTION = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
_FORMULAS = {_CPU_ATTENTION: _count_attention_flops} if _CPU_ATTENTION else {}


@dataclass(frozen=True)
class MacCount:
    """Multiply-accumulates of convolutions, matrix products and attention."""

    macs: int
    by_part: dict[str, int]
    fused_attention: int
    uncounted: tuple[str, ...]  # The other operators that ran, except views.


class _OperatorTracker(TorchDispatchMode):
    """Records the operators that run, and the peak total size of their live outputs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: set[Any] = set()
        self.live_bytes: dict[StorageWeakRef, int] = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operators.add(func.overloadpacket)
        # Before torch 2.2 a storage's Python object is temporary, so `weakref` cannot track its lifetime.
        self.live_bytes = {ref: size for ref, size in self.live_bytes.items() if not ref.expired()}
        inputs = {StorageWeakRef(storage) for storage in _iterate_storages((args, kwargs))}
        for storage in _iterate_storages(result):
            if (ref := StorageWeakRef(storage)) not in inputs:
                self.live_bytes[ref] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, sum(self.live_bytes.values()))
        return result


def _iterate_storages(values: Any) -> Iterator[torch.UntypedStorage]:
    """Weights in oneDNN's layout expose no storage; they are skipped, as weights are counted separately."""
    return (x.untyped_storage() for x in tree_flatten(values)[0] if isinstance(x, Tensor) and not x.is_mkldnn)


def count_macs(function: Callable[[], object], parts: Mapping[str, nn.Module] | None = None) -> MacCount:
    """A convolution is counted by its definition, regardless of the algorithm that the device uses."""
    counter = FlopCounterMode(display=False, custom_mapping=_FORMULAS)
    tracker = _OperatorTracker()
    flops = Counter(dict.fromkeys(parts or {}, 0))
    depth = start = 0

    def enter_layer(*_: object) -> None:
        nonlocal depth, start
        if not depth:
            start = counter.get_total_flops()
        depth += 1

    def exit_layer(name: str, *_: object) -> None:
        nonlocal depth
        depth -= 1
        if not depth:  # A layer counts towards its part even when it is called directly.
            flops[name] += counter.get_total_flops() - start

    with ExitStack() as hooks, tracker, counter:
        for name, part in (parts or {}).items():
            for layer in part.modules():
                hooks.enter_context(layer.register_forward_pre_hook(enter_layer))
                hooks.enter_context(layer.register_forward_hook(partial(exit_layer, name)))
        function()
    by_operator = counter.get_flop_counts().get("Global", {})
    return MacCount(
        counter.get_total_flops() // 2,
        {name: total // 2 for name, total in flops.items()},
        sum(total for operator, total in by_operator.items() if "attention" in str(operator)) // 2,
        tuple(sorted({operator.__name__.strip("_") for operator in tracker.operators - by_operator.keys()})),
    )


def measure_peak_bytes(function: Callable[[], object], device: str) -> int:
    """The peak tensor memory of `function`, beyond what was allocated before the call.

    On a CPU this excludes the scratch space that an operator frees before it returns.
    """
    if device != "cpu":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    tracker = _OperatorTracker()
    with tracker:
        function()
    return tracker.peak_bytes


def time_call(function: Callable[[], object], device: str) -> float:
    """Wall-clock milliseconds of `function`, including the kernels that it queues on `device`."""
    _synchronize_device(device)
    start = time.perf_counter()
    function()
    _synchronize_device(device)
    return 1000 * (time.perf_counter() - start)


def _synchronize_device(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def count_parameters(module: nn.Module) -> dict[str, int]:
    return {
        "params_total": sum(x.numel() for x in module.parameters()),
        "params_trainable": sum(x.numel() for x in module.parameters() if x.requires_grad),
    }


def keep_freed_memory() -> None:
    """Stop glibc from returning large buffers to the system, which causes page faults at every step."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        for parameter, size in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**29)):
            ctypes.CDLL(None).mallopt(parameter, size)
