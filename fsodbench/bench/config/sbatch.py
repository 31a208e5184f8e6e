"""The sbatch options of a task: the user's, completed with defaults that fit the partition."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fsodbench.errors import UserError

_DEFAULT_THREADS = 4
_DEFAULT_MINUTES = 240
_MEMORY_PER_RANK_MB = 32 * 1024
_USABLE_MEMORY_FRACTION = 0.9  # A node may reserve the rest for its daemons.
_SIGNAL_DELAY_SECONDS = 90
_UNLIMITED_MINUTES = 365 * 24 * 60
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
# sbatch's input variables, which override the directives of a batch script.
_VARIABLES = {
    "time": "SBATCH_TIMELIMIT",
    "mem": "SBATCH_MEM_PER_NODE",
    **{
        name: "SBATCH_" + name.upper().replace("-", "_")
        for name in (
            *("partition", "account", "qos", "constraint", "gres", "tres-per-task", "cpus-per-gpu"),
            *("gpus", "gpus-per-node", "gpus-per-task", "mem-per-cpu", "mem-per-gpu", "job-name"),
        )
    },
}
SINFO_FORMAT = "%P|%G|%c|%B|%m|%l"


@dataclass(frozen=True)
class NodeGroup:
    """The nodes of a partition that have one configuration: a line of `sinfo`. Zero means unlimited."""

    partition: str
    is_default: bool
    has_gpus: bool
    cpu_count: int
    memory_mb: int
    max_minutes: int


def parse_node_groups(sinfo_output: str, partitions: str | None) -> list[NodeGroup]:
    """The groups of the comma-separated `partitions`, or else of the default partition, or else all."""
    groups = []
    for line in sinfo_output.splitlines():
        if len(fields := line.strip().split("|")) == len(SINFO_FORMAT.split("|")):
            name, gres, cpus, max_cpus, memory, max_time = fields
            cpu_count = min(_parse_count(cpus), _parse_count(max_cpus) or _parse_count(cpus))
            sizes = cpu_count, _parse_count(memory), parse_minutes(max_time) if max_time != "n/a" else 0
            groups.append(NodeGroup(name.removesuffix("*"), name.endswith("*"), _contains_gpu(gres), *sizes))
    if partitions:
        return [group for group in groups if group.partition in partitions.split(",")]
    return [group for group in groups if group.is_default] or groups


def _parse_count(text: str) -> int:
    """sinfo writes `16+` for a minimum, and `UNLIMITED`."""
    return int(text.rstrip("+")) if text.rstrip("+").isdigit() else 0


def parse_minutes(text: str) -> int:
    """A SLURM time limit in minutes, rounded up as SLURM does. Zero means unlimited."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        raise UserError(
            f"The time limit {text!r} is not in one of SLURM's formats: minutes, minutes:seconds, "
            "hours:minutes:seconds, days-hours, days-hours:minutes or days-hours:minutes:seconds."
        )
    values = [int(value) for value in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(values) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(
        value * unit for value, unit in zip(values, units, strict=False)
    )
    return math.ceil(seconds / 60)


def _contains_gpu(resources: str) -> bool:
    """Whether a GRES or TRES list, such as `lscratch:100,gpu:a100:2`, has a GPU or a GPU shard."""
    return bool(re.search(r"(?:^|,)(?:gres[/:])?(?:gpu|shard|mps)(?:[:=,]|$)", resources))


def requests_gpus(options: Mapping[str, Any]) -> bool:
    """Options such as `mem-per-gpu`, `gpu-bind` and `gres=lscratch:100` do not request a GPU."""
    resources = (str(options.get(name, "")) for name in ("gres", "tres-per-task"))
    return any(name in options for name in _GPU_OPTIONS) or any(map(_contains_gpu, resources))


def add_environment_options(options: Mapping[str, str]) -> dict[str, str]:
    """`options`, and the options that SBATCH_* variables give and that `options` does not replace."""
    inherited = {name: os.environ[variable] for name, variable in _VARIABLES.items() if os.getenv(variable)}
    if any(name in options for name in _MEMORY_OPTIONS):  # These exclude each other.
        inherited = {name: value for name, value in inherited.items() if name not in _MEMORY_OPTIONS}
    return inherited | {name: str(value) for name, value in options.items()}


@contextmanager
def unset_option_variables() -> Iterator[None]:
    """In this context, the directives of a batch script take effect whatever SBATCH_* variables were set."""
    saved = {variable: os.environ.pop(variable) for variable in _VARIABLES.values() if variable in os.environ}
    try:
        yield
    finally:
        os.environ.update(saved)


@dataclass(frozen=True)
class Resources:
    """What a study's tasks request. `options` are the user's, and `groups` are the partition's nodes."""

    options: Mapping[str, str]
    groups: Sequence[NodeGroup]
    uses_gpus: bool

    def choose_threads(self, ranks: int) -> int:
        """The default number of threads for each of a task's `ranks`."""
        if count := _parse_count(self.options.get("cpus-per-gpu", "")):
            return count
        cpu_count = max((group.cpu_count for group in self._list_eligible_groups()), default=0)
        return max(1, min(_DEFAULT_THREADS, cpu_count // ranks)) if cpu_count else _DEFAULT_THREADS

    def build_parameters(self, threads: int, ranks: int, job_name: str) -> dict[str, Any]:
        """Arguments for `SlurmExecutor.update_parameters`."""
        options: dict[str, Any] = {"kill-on-invalid-dep": "yes", "requeue": True}
        if self.uses_gpus and not requests_gpus(self.options):
            options["gpus-per-node"] = ranks
        if self.uses_gpus and not any(name in self.options for name in _MEMORY_OPTIONS):
            options["mem"] = self._choose_memory(ranks)
        if "gpus-per-task" in self.options or "tres-per-task" in self.options:
            options["ntasks"] = 1  # sbatch rejects those options without `ntasks`.
        if "gpus-per-socket" in self.options:
            options["sockets-per-node"] = 1  # sbatch requires it with `gpus-per-socket`.
        limits = (group.max_minutes for group in self.groups if group.max_minutes)
        options["time"] = min([_DEFAULT_MINUTES, *limits])
        options |= {name: value or True for name, value in self.options.items()} | {"job-name": job_name}
        # submitit caps requeues after timeouts only, and distinguishes those from preemptions by `time`.
        minutes = parse_minutes(str(options.get("time-min", options["time"]))) or _UNLIMITED_MINUTES
        parameters: dict[str, Any] = {
            "time": minutes,
            "signal_delay_s": min(_SIGNAL_DELAY_SECONDS, minutes * 60 // 4),
            "stderr_to_stdout": True,
            "additional_parameters": {name.replace("-", "_"): value for name, value in options.items()},
        }
        # cpus-per-gpu excludes cpus-per-task, which srun does not inherit since SLURM 22.05.
        if "cpus-per-gpu" not in options:
            cpu_count = threads * ranks
            parameters |= {"cpus_per_task": cpu_count, "srun_args": [f"--cpus-per-task={cpu_count}"]}
        return parameters

    def _list_eligible_groups(self) -> list[NodeGroup]:
        return [group for group in self.groups if group.has_gpus or not self.uses_gpus]

    def _choose_memory(self, ranks: int) -> str:
        memory_mb = _MEMORY_PER_RANK_MB * ranks
        if node_mb := max((group.memory_mb for group in self._list_eligible_groups()), default=0):
            memory_mb = min(memory_mb, int(node_mb * _USABLE_MEMORY_FRACTION))
        return f"{memory_mb}M" if memory_mb % 1024 else f"{memory_mb // 1024}G"
