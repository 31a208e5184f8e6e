"""Replaying a function as CUDA graphs, one for each combination of input shapes."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fsodbench.bench.engine.host_dependence import CaptureError, RejectHostSync, snapshot_host_state
from fsodbench.methods.ops.structures import map_leaves, map_tensors
from fsodbench.methods.ops.triton_support import load_triton_kernels
from fsodbench.methods.seeding import global_rng_lock

WARMUP_CALLS = (
    2  # The first creates constants and optimiser state; the second must then change no Python state.
)
_MAX_GRAPHS = 128
_TRUSTED_PACKAGES = ("fsodbench", "torch", "torchvision", "timm")


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class GraphCache[T, U]:
    """Calls `function` eagerly until an input's shapes recur, and then replays a graph of it.

    The eager calls are real ones, so nothing is computed twice. If capture fails, it logs the reason once and
    stays eager. Without `is_enabled`, it is always eager.
    """

    def __init__(
        self, function: Callable[[T], U], model: nn.Module, description: str, *, is_enabled: bool
    ) -> None:
        self.is_enabled = is_enabled
        self.replay_count = 0
        self._function = function
        self._model = model
        self._description = description
        self._has_plugins = any(
            type(x).__module__.partition(".")[0] not in _TRUSTED_PACKAGES for x in model.modules()
        )
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}
        self._side_stream: torch.cuda.Stream | None = None

    def __call__(self, inputs: T) -> U:
        if not self.is_enabled:
            return self._function(inputs)
        tensors, key = _flatten_inputs(inputs)
        if key not in self._graphs:
            self._call_counts[key] += 1
            if self._call_counts[key] <= WARMUP_CALLS or len(self._graphs) >= _MAX_GRAPHS:
                return self._warm_up(inputs, checks_state=self._call_counts[key] == WARMUP_CALLS)
            try:
                self._graphs[key] = self._capture_graph(inputs, tensors[0])
            except Exception as error:  # A capture runs no kernel, so the eager call can follow it.
                first_line = str(error).partition("\n")[0]
                self.disable_capture(
                    first_line if isinstance(error, CaptureError) else f"capture failed: {first_line}"
                )
                return self._function(inputs)
        graph = self._graphs[key]
        for static, tensor in zip(graph.inputs, tensors, strict=True):
            static.copy_(tensor)
        graph.graph.replay()
        self.replay_count += 1
        outputs: U = map_tensors(graph.outputs, Tensor.clone)  # The next replay overwrites them.
        return outputs

    def disable_capture(self, reason: str) -> None:
        if self.is_enabled:
            logging.getLogger("fsodbench").warning(
                "%s runs without CUDA graphs, because %s.", self._description, reason
            )
        self.is_enabled = False

    def release_graphs(self) -> None:
        if self._graphs:
            with global_rng_lock:
                self._graphs.clear()

    __del__ = release_graphs

    def _warm_up(self, inputs: T, *, checks_state: bool) -> U:
        if not (checks_state and self._has_plugins):
            return self._function(inputs)
        before = snapshot_host_state(self._model)
        outputs = self._function(inputs)
        if changed := [
            name for name, value in snapshot_host_state(self._model).items() if before.get(name) != value
        ]:
            self.disable_capture(f"each call changes {changed[0]}")
        return outputs

    def _capture_graph(self, inputs: T, example: Tensor) -> _Graph:
        if load_triton_kernels(example) is None:
            raise CaptureError("Triton is unavailable")
        static_inputs = map_leaves(inputs, _create_static_input)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(example.device)
        if stream == torch.cuda.default_stream(example.device):  # It cannot be captured.
            stream = self._side_stream = self._side_stream or torch.cuda.Stream(example.device)
        # These graphs never run at the same time, so they share their memory.
        pool = next(iter(self._graphs.values())).graph.pool() if self._graphs else None
        # Only this thread is restricted during the capture, so other jobs continue on their own streams.
        # Capturing registers the graph with the global generator, so it takes that generator's lock.
        with global_rng_lock, torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                with RejectHostSync() if self._has_plugins else nullcontext():  # type: ignore[no-untyped-call]
                    outputs = self._function(static_inputs)
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return _Graph(graph, _flatten_inputs(static_inputs)[0], outputs)


def _flatten_inputs(inputs: object) -> tuple[list[Tensor], Hashable]:
    """The tensors, and a key of their shapes and of the other values, which a graph treats as constants."""
    leaves: list[Any] = []
    map_leaves(inputs, leaves.append)
    key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else None if callable(x) else x for x in leaves)
    return [x for x in leaves if isinstance(x, Tensor)], key


def _create_static_input(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_like(value)
    return _reject_file_access if callable(value) else value


def _reject_file_access() -> NoReturn:
    raise CaptureError("it loads the original images")
