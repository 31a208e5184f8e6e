"""Running independent tasks in parallel threads.

On a CPU, narrow heads gain more from a second core as a second task than as intra-operator parallelism. On a
GPU each thread has its own stream, so the small kernels of several tasks overlap.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

import torch

ProgressCallback = Callable[[float, int], None]  # Called with the completed and the total units of work.
MAX_GPU_THREADS = 16
_MAX_CPU_THREADS = 8


def ignore_progress(completed: float, total: int) -> None:
    """The default `ProgressCallback`."""


def _initialise_thread(torch_threads: int, device: str) -> None:
    if device != "cpu":
        torch.cuda.set_stream(torch.cuda.Stream(device))
    torch.set_num_threads(torch_threads)
    # Threads share autocast's weight cache and clear it for each other, which varies the rounding.
    torch.set_autocast_cache_enabled(False)


def _wait_for_stream(device: str) -> None:
    """Afterwards, other streams can read what this thread has computed."""
    if device != "cpu":
        torch.cuda.current_stream(device).synchronize()


def run_in_threads[T](
    tasks: Sequence[Callable[[ProgressCallback], T]],
    device: str,
    progress: ProgressCallback = ignore_progress,
) -> list[T]:
    """The tasks' results, in order. A failure or Ctrl-C cancels the others at their next progress report."""
    core_count = torch.get_num_threads()
    thread_count = max(
        1, min(len(tasks), min(core_count, _MAX_CPU_THREADS) if device == "cpu" else MAX_GPU_THREADS)
    )
    fractions = [0.0] * len(tasks)
    cancelled = threading.Event()
    progress_lock = threading.Lock()

    def run_task(index: int) -> T:
        def report_progress(completed: float, total: int) -> None:
            if cancelled.is_set():
                raise CancelledError
            with progress_lock:
                fractions[index] = completed / total
                progress(sum(fractions), len(tasks))

        result = tasks[index](report_progress)
        _wait_for_stream(device)
        report_progress(1, 1)
        return result

    if thread_count == 1:
        return list(map(run_task, range(len(tasks))))
    _wait_for_stream(device)
    pool = ThreadPoolExecutor(
        thread_count, initializer=_initialise_thread, initargs=(max(1, core_count // thread_count), device)
    )
    try:
        return list(pool.map(run_task, range(len(tasks))))
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)
