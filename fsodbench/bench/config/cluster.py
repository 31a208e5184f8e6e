"""The SLURM options of a study, and the runtime that they select."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from fsodbench.bench.config.sbatch import (
    SINFO_FORMAT,
    NodeGroup,
    Resources,
    add_environment_options,
    parse_minutes,
    parse_node_groups,
    requests_gpus,
)
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.errors import UserError

_RESERVED_OPTIONS = (
    "array",
    "dependency",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "ntasks-per-gpu",
    "cpus-per-task",
    "output",
    "error",
    "signal",
)
_HARDWARE_OPTIONS = ("partition", "constraint", "gres", "gpus", "gpus-per-node", "nodelist")


@dataclass(frozen=True)
class Cluster:
    """`sbatch` holds options for every job, by their long names, such as `partition`, `time` and `mem`."""

    sbatch: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in self.sbatch.items():
            if not re.fullmatch(r"[a-z][a-z-]+", name) or not str(value).isprintable():
                raise UserError(f"--sbatch takes NAME=VALUE, such as partition=gpu, not {name}={value!r}.")
            if name in _RESERVED_OPTIONS:
                raise UserError(
                    f"fsodbench sets sbatch's --{name} itself; see --threads, --workers and --ranks."
                )
            if name in ("time", "time-min"):
                parse_minutes(str(value))

    def query_resources(self, device: str) -> Resources:
        return Resources(add_environment_options(self.sbatch), self._query_node_groups(), device == "cuda")

    def _query_node_groups(self) -> list[NodeGroup]:
        output = run_slurm_command("sinfo", "--noheader", "--all", "--exact", f"--format={SINFO_FORMAT}")
        return parse_node_groups(output, add_environment_options(self.sbatch).get("partition"))

    def select_runtime(self, device: str, precision: str) -> Runtime:
        """Device `auto` is cuda if a GPU is requested or in the partition; precision `auto` is then fp32."""
        if not find_spec("submitit"):
            raise UserError('--slurm needs submitit: pip install "fsodbench[slurm]".')
        if device not in ("auto", "cpu", "cuda"):
            raise UserError(f"With --slurm the device is auto, cpu or cuda, not {device!r}.")
        if device == "auto":
            options = add_environment_options(self.sbatch)
            has_gpus = requests_gpus(options) or any(group.has_gpus for group in self._query_node_groups())
            device = "cuda" if has_gpus else "cpu"
        precision = "fp32" if (device, precision) == ("cuda", "auto") else precision
        hardware_options = [
            f"{name}={self.sbatch[name]}" for name in _HARDWARE_OPTIONS if name in self.sbatch
        ]
        return Runtime(
            device,
            Runtime.from_options("cpu", precision).precision,
            " ".join(["SLURM", device, *hardware_options]),
        )


def run_slurm_command(*command: str) -> str:
    """Run a SLURM command and return its standard output."""
    if not shutil.which(command[0]):
        raise UserError(f"--slurm needs SLURM's `{command[0]}`, which this machine does not have.")
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise UserError(f"`{command[0]}` failed: {process.stderr.strip()}")
    return process.stdout
