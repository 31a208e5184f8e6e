"""The CPU counters of this process and its cores, which show whether a timing ran alone."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Usage:
    """Cumulative counters. Those that only Linux provides are None elsewhere."""

    wall_seconds: float
    process_cpu_seconds: float
    core_count: int
    busy_seconds: float | None  # Summed over the cores that this process may use.
    queued_seconds: float | None  # This thread's wait for a core.


def read_usage() -> Usage:
    core_count = 1
    busy_seconds = queued_seconds = None
    if hasattr(os, "sched_getaffinity"):
        names = {f"cpu{index}" for index in os.sched_getaffinity(0)}
        core_count = len(names)
        with suppress(OSError):
            rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
            # The columns are user, nice, system, idle, iowait, irq, softirq and steal.
            ticks = sum(
                int(field) for row in rows if row and row[0] in names for field in (*row[1:4], *row[6:9])
            )
            busy_seconds = ticks / os.sysconf("SC_CLK_TCK")
            queued_seconds = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return Usage(time.perf_counter(), time.process_time(), core_count, busy_seconds, queued_seconds)
