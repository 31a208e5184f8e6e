"""The wall time, CPU time and peak memory of a Python process."""

import subprocess
import sys
from typing import NamedTuple

# Linux starts a child's peak memory at its parent's, so a small intermediate process measures it.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
status = subprocess.run(sys.argv[1:]).returncode
wall, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
peak = usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
print("\\n", status, wall, usage.ru_utime + usage.ru_stime, peak)
"""


class Usage(NamedTuple):
    output: str
    wall_s: float
    cpu_s: float
    peak_mib: float


def measure_process(*arguments: object, status: int = 0) -> Usage:
    """Run `python ARGUMENTS`, and exit with its output unless it returns `status`."""
    command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    output, _, usage = process.stdout.rstrip().rpartition("\n")
    if int(usage.split()[0]) != status:
        sys.exit(f"{arguments} failed:\n{output}{process.stderr}")
    return Usage(output, *map(float, usage.split()[1:]))
