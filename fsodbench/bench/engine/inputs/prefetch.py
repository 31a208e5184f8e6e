"""Running a function ahead of its consumer, in `DataLoader` worker processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fsodbench.bench.engine.forkserver import get_worker_context
from fsodbench.bench.engine.processes import exit_after_event
from fsodbench.errors import UserError
from fsodbench.methods.ops.structures import map_leaves, map_tensors

_MIN_SHARED_BYTES = 2**21  # A smaller tensor is pickled, which is faster than passing shared memory.
_main_module_lock = threading.Lock()


@dataclass(frozen=True)
class _Chunks(Dataset[Any]):
    function: Callable[[Any], Any]
    chunks: Sequence[Sequence[Any]]

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: int) -> Any:
        try:
            results = [self.function(item) for item in self.chunks[index]]
        except UserError as error:
            return error  # `DataLoader` would add a traceback to its message.
        return map_tensors(results, lambda x: x.numpy() if x.nbytes < _MIN_SHARED_BYTES else x)


def prefetch_results[T, U](
    function: Callable[[T], U], items: Sequence[T], worker_count: int, chunk_size: int = 1
) -> Iterator[U]:
    """`map(function, items)`, computed in up to `worker_count` processes, `chunk_size` items at a time."""
    chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
    worker_count = min(worker_count, len(chunks) // 4)  # Starting a worker takes longer than a few chunks.
    if not worker_count or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    loader = DataLoader(
        _Chunks(function, chunks),
        batch_size=None,
        num_workers=worker_count,
        collate_fn=_return_unchanged,
        worker_init_fn=partial(_initialise_worker, dict(os.environ)),
        multiprocessing_context=get_worker_context(),
        generator=torch.Generator(),  # By default it would draw from the global generator.
    )
    with _hide_main_module():
        iterator = iter(loader)
    for results in iterator:
        if isinstance(results, UserError):
            raise results
        for result in results:
            yield map_leaves(result, lambda x: torch.from_numpy(x) if isinstance(x, np.ndarray) else x)


def _return_unchanged(results: Any) -> Any:
    return results


def _initialise_worker(environment: Mapping[str, str], worker_index: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(environment)
    parent = multiprocessing.parent_process()
    assert parent is not None
    exit_after_event(parent.join)


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Processes that start meanwhile do not import the caller's script, so it needs no `__main__` guard."""
    with _main_module_lock:
        main_module = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main_module
