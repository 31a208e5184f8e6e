"""Timing a model alone: without other jobs of this store on the machine, and without other CPU load."""

import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from threading import Event

from filelock import FileLock, Timeout

from fsodbench.errors import UserError
from fsodbench.standalone.usage import Usage, read_usage
from fsodbench.store import Store, is_lock_held, make_key
from fsodbench.store_files import list_entries

_DEFAULT_TIMEOUT_SECONDS = 5
_LOCK_TIMEOUT_SECONDS = 600  # Limits the wait for a suspended process that holds the timing lock.
_MAX_ATTEMPTS = 3
_PROBE_SECONDS = 0.1
_MAX_FOREIGN_FRACTION = 0.2  # Of the usable cores.
_MAX_STALLED_FRACTION = 0.05  # Of the wall time.
_TICK_ERROR_SECONDS = 0.02  # /proc/stat counts in ticks of 10 ms.
_timed_out: ContextVar[Event | None] = ContextVar("timed_out", default=None)


def get_idle_timeout() -> float:
    """The seconds that a timing waits for an idle machine. With 0, timings are never repeated."""
    text = os.environ.get("FSODBENCH_IDLE_SECONDS", str(_DEFAULT_TIMEOUT_SECONDS))
    with suppress(ValueError):
        if math.isfinite(seconds := float(text)) and seconds >= 0:
            return seconds
    raise UserError(f"FSODBENCH_IDLE_SECONDS must be a non-negative number of seconds, not {text!r}.")


@contextmanager
def register_job(store: Store) -> Iterator[None]:
    """Wait until no model is being timed on this machine, then keep timings from starting."""
    path = _get_lock_directory(store) / os.urandom(8).hex()
    with ExitStack() as stack:
        stack.callback(path.unlink, missing_ok=True)
        with _hold_timing_lock(store):
            stack.enter_context(FileLock(path))
        yield


def time_alone[T](measure: Callable[[], T], read_usage: Callable[[], Usage] = read_usage) -> tuple[T, bool]:
    """Call `measure` while no job can start. Returns its result, and whether it ran without contention.

    This waits up to `get_idle_timeout()` for an idle machine, and repeats a call that was contended.
    `read_usage` reads the counters of the process that does the work.
    """
    store = Store()
    timeout_seconds = get_idle_timeout()
    with _hold_timing_lock(store) as is_locked:
        for _ in range(_MAX_ATTEMPTS):
            was_idle = timeout_seconds > 0 and _wait_until_idle(store, timeout_seconds)
            has_jobs = _has_running_jobs(store)
            start = read_usage()
            result = measure()
            is_alone = is_locked and not has_jobs and not _is_contended(start, read_usage())
            if is_alone or not was_idle:
                break
    return result, is_alone


@contextmanager
def limit_idle_waits() -> Iterator[None]:
    """After a wait times out, the next timings only probe the machine, until one finds it idle."""
    token = _timed_out.set(Event())
    try:
        yield
    finally:
        _timed_out.reset(token)


def wait_for_idle_machine(store: Store) -> bool:
    """Wait up to `get_idle_timeout()` until a timing could start. Returns False on timeout."""
    with _hold_timing_lock(store):
        return _wait_until_idle(store, get_idle_timeout())


def is_machine_idle() -> bool:
    """Whether other processes leave the usable cores idle during a probe of `_PROBE_SECONDS`."""
    start = read_usage()
    time.sleep(_PROBE_SECONDS)
    return not _has_foreign_load(start, read_usage())


def _get_lock_directory(store: Store) -> Path:
    """The directory with a lock for each running job of this machine. Machines can share a store."""
    return store.root / "running" / make_key(platform.node())


@contextmanager
def _hold_timing_lock(store: Store) -> Iterator[bool]:
    """Yields whether the lock was acquired. `profile` must also work with a read-only store."""
    lock = store.get_lock(make_key("timing", platform.node()))
    with suppress(Timeout, OSError):
        lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _has_running_jobs(store: Store) -> bool:
    """The caller holds the timing lock. Removes the locks of killed jobs."""
    for path in list_entries(_get_lock_directory(store), "[0-9a-f]{16}"):
        if is_lock_held(path):
            return True
        path.unlink(missing_ok=True)
    return False


def _wait_until_idle(store: Store, timeout_seconds: float) -> bool:
    timed_out = _timed_out.get() or Event()
    deadline = time.monotonic() + (0 if timed_out.is_set() else timeout_seconds)
    while not is_machine_idle() or _has_running_jobs(store):
        if time.monotonic() > deadline:
            timed_out.set()
            return False
    timed_out.clear()
    return True


def _has_foreign_load(start: Usage, end: Usage) -> bool:
    if start.busy_seconds is None or end.busy_seconds is None:
        return False
    foreign_seconds = (
        end.busy_seconds - start.busy_seconds - (end.process_cpu_seconds - start.process_cpu_seconds)
    )
    capacity_seconds = end.core_count * (end.wall_seconds - start.wall_seconds)
    return foreign_seconds > _MAX_FOREIGN_FRACTION * capacity_seconds + _TICK_ERROR_SECONDS


def _is_contended(start: Usage, end: Usage) -> bool:
    wall_seconds = end.wall_seconds - start.wall_seconds
    if start.queued_seconds is None or end.queued_seconds is None:
        stalled_seconds = wall_seconds - (end.process_cpu_seconds - start.process_cpu_seconds)
    else:
        stalled_seconds = end.queued_seconds - start.queued_seconds
    return stalled_seconds > _MAX_STALLED_FRACTION * wall_seconds or _has_foreign_load(start, end)
