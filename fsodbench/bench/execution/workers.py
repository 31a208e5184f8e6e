"""Processes that run a study's jobs, one for each GPU or group of cores."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Self

import torch

from fsodbench.bench.engine.forkserver import get_worker_context
from fsodbench.bench.engine.inputs.feature_cache import get_feature_cache
from fsodbench.bench.engine.inputs.resident_features import get_resident_features
from fsodbench.bench.engine.processes import exit_after_event
from fsodbench.bench.engine.runtime import Runtime, count_usable_cores, keep_freed_memory
from fsodbench.bench.engine.threads import MAX_GPU_THREADS
from fsodbench.errors import UserError
from fsodbench.methods.plugins.loader import PluginSnapshot
from fsodbench.methods.registry import restore_plugins

_MAX_CPU_WORKERS = 8
Call = Callable[[Runtime], Any]


@dataclass(frozen=True)
class WorkerConfig:
    runtimes: tuple[Runtime, ...]  # One for each worker.
    threads: int
    is_inline: bool  # The one worker is the calling thread, which a debugger can reach.

    @classmethod
    def from_options(cls, runtime: Runtime, workers: int | None = None, threads: int | None = None) -> Self:
        """By default a worker for each GPU or, on a CPU, for each core up to eight."""
        require_positive(workers=workers, threads=threads)
        devices = runtime.list_devices()
        cpu_workers = min(_MAX_CPU_WORKERS, max(1, count_usable_cores() // (threads or 1)))
        count = workers or (cpu_workers if runtime.device == "cpu" else len(devices))
        runtimes = tuple(replace(runtime, device=devices[index % len(devices)]) for index in range(count))
        # `get_num_threads` follows OMP_NUM_THREADS.
        default_threads = max(1, min(count_usable_cores() // count, torch.get_num_threads()))
        return cls(runtimes, threads or default_threads, workers == 1)

    @property
    def group_size(self) -> int:
        """The most small jobs that one worker runs at once, each in a thread with its own CUDA stream."""
        return 1 if self.is_inline or self.runtimes[0].device == "cpu" else MAX_GPU_THREADS


def require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise UserError(f"--{name} must be at least 1, not {count}.")


def prepare_process(runtime: Runtime, threads: int, plugins: PluginSnapshot) -> None:
    """Make this process ready for jobs."""
    torch.set_num_threads(threads)
    keep_freed_memory()
    if runtime.device.startswith("cuda:"):
        torch.cuda.set_device(runtime.device)
    get_resident_features(runtime.device).clear_if_full()
    restore_plugins(plugins)


class WorkerPool:
    """Runs calls, each with its worker's runtime. A worker starts when first needed, or after it died.

    Each has an executor of its own, so the death of one affects no other call.
    """

    def __init__(self, config: WorkerConfig, plugins: PluginSnapshot) -> None:
        self.config = config
        self._plugins = plugins
        self._executors: dict[int, tuple[ProcessPoolExecutor, Connection]] = {}
        self._calls: dict[Future[Any], tuple[int, Any]] = {}  # The worker's index, and the caller's tag.
        self._inline_calls: list[tuple[Any, Call]] = []

    @property
    def idle_count(self) -> int:
        return len(self.config.runtimes) - len(self.running)

    @property
    def running(self) -> list[Any]:
        return [tag for _, tag in self._calls.values()] + [tag for tag, _ in self._inline_calls]

    def submit_call(self, tag: Any, call: Call) -> None:
        if self.config.is_inline:
            self._inline_calls.append((tag, call))
            return
        index = min(set(range(len(self.config.runtimes))) - {index for index, _ in self._calls.values()})
        arguments = (call, self.config.runtimes[index], self.config.threads, self._plugins)
        try:
            future = self._get_executor(index).submit(_run_in_worker, *arguments)
        except BrokenProcessPool:  # It died while it was idle.
            self._stop_worker(index)
            future = self._get_executor(index).submit(_run_in_worker, *arguments)
        self._calls[future] = index, tag

    def collect_results(self, timeout: float = 1.0) -> Iterator[tuple[Any, Any]]:
        """The tag and result of each call that ends in time. The result is None if its worker was killed."""
        if self._inline_calls:
            tag, call = self._inline_calls.pop()
            yield tag, call(self.config.runtimes[0])
        elif not self._calls:
            time.sleep(timeout)
        for future in wait(self._calls, timeout, FIRST_COMPLETED).done:
            index, tag = self._calls.pop(future)
            is_killed = isinstance(future.exception(), BrokenProcessPool)
            if is_killed:
                self._stop_worker(index)
            yield tag, None if is_killed else future.result()

    def close(self) -> None:
        for index in list(self._executors):
            self._stop_worker(index)

    def _get_executor(self, index: int) -> ProcessPoolExecutor:
        if index not in self._executors:
            context = get_worker_context()
            reader, writer = context.Pipe(duplex=False)
            arguments = (
                reader,
                dict(os.environ),
                get_feature_cache().run_start_time,
                self.config.runtimes[index].device != "cpu",
            )
            self._executors[index] = ProcessPoolExecutor(1, context, _initialise_worker, arguments), writer
        return self._executors[index][0]

    def _stop_worker(self, index: int) -> None:
        executor, writer = self._executors.pop(index)
        writer.close()
        executor.shutdown()


@contextmanager
def start_workers(config: WorkerConfig, plugins: PluginSnapshot) -> Iterator[WorkerPool]:
    """On exit, the workers are stopped immediately."""
    pool = WorkerPool(config, plugins)
    threads = torch.get_num_threads()
    try:
        if config.is_inline:
            prepare_process(config.runtimes[0], config.threads, plugins)
        yield pool
    finally:
        pool.close()
        torch.set_num_threads(threads)


def _initialise_worker(
    reader: Connection, environment: Mapping[str, str], run_start: float, uses_gpu: bool
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The pipe closes when the parent stops this worker, or dies.
    exit_after_event(partial(reader.poll, None))
    os.environ.clear()  # The fork server's environment is that of the first run that needed it.
    os.environ.update(environment)
    get_feature_cache().run_start_time = run_start
    if uses_gpu:
        get_worker_context()  # The server of its `DataLoader` workers starts while CUDA does.


def _run_in_worker(call: Call, runtime: Runtime, threads: int, plugins: PluginSnapshot) -> Any:
    prepare_process(runtime, threads, plugins)  # Not in the initialiser, whose errors never reach the parent.
    return call(runtime)
