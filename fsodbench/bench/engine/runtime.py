"""Where, and at what precision, models run."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch

from fsodbench import __version__
from fsodbench.errors import UserError, format_unknown_name
from fsodbench.methods.ops import onednn
from fsodbench.methods.ops.backend import Backend, StaticBackend, use_backend
from fsodbench.standalone.devices import disable_tf32, list_usable_gpus, resolve_device
from fsodbench.standalone.measurement import keep_freed_memory as keep_freed_memory

# Those that can change a score.
LIBRARIES = ("torch", "torchvision", "timm", "transformers", "numpy", "pillow")
_PRECISIONS = ("auto", "fp32", "bf16")


@dataclass(frozen=True)
class Runtime:
    device: str
    precision: str
    remote_hardware: str = ""  # Describes the hardware, if it is not this machine's.

    @classmethod
    def from_options(cls, device: str = "auto", precision: str = "auto") -> Self:
        """`auto` is a GPU if torch can use one, and bfloat16 only on hardware that computes in it."""
        if precision not in _PRECISIONS:
            raise UserError(format_unknown_name("precision", precision, _PRECISIONS))
        try:
            device, warning = resolve_device(device)
        except ValueError as error:
            raise UserError(str(error)) from None
        if warning:
            _warn_once(warning)
        if precision == "auto":
            precision = "bf16" if _has_native_bf16(device) else "fp32"
        return cls(device, precision)

    def list_devices(self) -> list[str]:
        """The devices that workers or ranks can use: for `cuda`, every usable GPU."""
        return list_usable_gpus() if self.device == "cuda" else [self.device]

    @property
    def uses_graphs(self) -> bool:
        """Whether steps are captured as CUDA graphs. `FSODBENCH_GRAPHS=0` turns that off, for debugging."""
        return self.device.startswith("cuda") and os.environ.get("FSODBENCH_GRAPHS") != "0"

    def select_backend(self) -> Backend:
        if self.device != "cpu":
            return StaticBackend()
        return onednn.OneDnnBackend() if onednn.is_available() else Backend()

    @contextmanager
    def activate(self, backend: Backend | None = None) -> Iterator[None]:
        """The precision and backend of every forward pass. TF32 stays disabled for the backward pass."""
        if self.device != "cpu":
            disable_tf32()
        device_type = "cpu" if self.device == "cpu" else "cuda"
        with (
            use_backend(backend or self.select_backend()),
            torch.autocast(device_type, torch.bfloat16, enabled=self.precision == "bf16"),
        ):
            yield

    def describe_hardware(self) -> str:
        return self.remote_hardware or (
            _get_processor_name() if self.device == "cpu" else _get_gpu_name(self.device)
        )

    def describe_environment(self) -> dict[str, Any]:
        """What a result records about how it was made."""
        machine = {
            "device": self.describe_hardware(),
            "threads": torch.get_num_threads(),
            "precision": self.precision,
        }
        return machine | ({} if self.device == "cpu" else {"tf32": False}) | _get_software_versions()


@cache
def _warn_once(message: str) -> None:
    print(message, file=sys.stderr)


def _has_native_bf16(device: str) -> bool:
    """Emulated bfloat16 is several times slower than float32."""
    if device == "cpu":
        return onednn.has_native_bfloat16()
    gpus = Runtime(device, "bf16").list_devices()
    return all(torch.cuda.get_device_capability(gpu) >= (8, 0) for gpu in gpus)


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_get_gpu_name = cache(torch.cuda.get_device_name)


@cache
def _get_processor_name() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in (info.read_text() if info.exists() else "").split("\n") if "model name" in line]
    name = names[0].partition(":")[2].strip() if names else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


@cache
def _get_software_versions() -> dict[str, str | None]:
    versions = {"fsodbench": __version__} | {name: version(name) for name in LIBRARIES}
    checkout, commit = Path(__file__).parents[3], None
    if (checkout / ".git").exists() and shutil.which("git"):
        command = [
            "git",
            "--no-optional-locks",
            "-C",
            str(checkout),
            "status",
            "--porcelain=2",
            "--branch",
            "fsodbench",
        ]
        lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
        if lines:  # Only the package counts as changed: results are written into the checkout too.
            commit = lines[0].split()[-1][:10] + "-dirty" * any(not line.startswith("#") for line in lines)
    return {"python": platform.python_version(), **versions, "commit": commit}
