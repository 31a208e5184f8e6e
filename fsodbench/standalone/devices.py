"""Which CUDA devices this build of torch can use, and their float32 arithmetic."""

from __future__ import annotations

import re
import subprocess
import sys
import warnings
from functools import lru_cache

import torch

_KERNEL_PROBE = """
import sys, torch
try:
    x = torch.ones(1, 1, 4, 4, device=sys.argv[1])
    torch.nn.functional.conv2d(x, x).item()
except Exception as error:
    print(error)
    sys.exit(1)
"""
_PROBE_TIMEOUT_SECONDS = 120


def resolve_device(device: str) -> tuple[str, str]:
    """The device that `device` (auto, cpu, cuda or cuda:N) stands for, and a warning, which may be empty.

    Raises ValueError if `device` does not exist or is unusable. `auto` falls back to the CPU instead.
    """
    if device == "cpu":
        return device, ""
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["auto", "cpu", *(["cuda", *names] if names else [])]
    if device not in choices:
        raise ValueError(f"There is no device {device!r} here; choose from {', '.join(choices)}.")
    candidates = [device] if device in names else names
    usable = [name for name in candidates if not probe_gpu(name)]
    unusable = [name for name in candidates if name not in usable]
    if not unusable:
        return ({"auto": "cuda" if usable else "cpu"}.get(device, device)), ""
    reason = f"torch {torch.__version__} cannot use {unusable[0]}: {probe_gpu(unusable[0])}."
    if usable:
        # A tensor sent to plain `cuda` goes to cuda:0.
        usable = usable if usable[0] == "cuda:0" else usable[:1]
        return ("cuda" if usable[0] == "cuda:0" else usable[0]), f"Using {', '.join(usable)}, as {reason}"
    if device == "auto":
        return "cpu", f"Using the CPU, as {reason}"
    raise ValueError(
        f"--device {device}: {reason} Update the driver, install a build of torch for this GPU, "
        "or use --device cpu."
    )


def list_usable_gpus() -> list[str]:
    names = (f"cuda:{index}" for index in range(torch.cuda.device_count()))
    return [name for name in names if not probe_gpu(name)]


@lru_cache(maxsize=None)
def probe_gpu(device: str) -> str:
    """Why `device` is unusable, or an empty string. It leaves no CUDA context in this process.

    `device_count` asks NVML, which also lists GPUs whose driver or architecture is too old for torch.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns at length about an unsupported architecture.
            major, minor = torch.cuda.get_device_capability(device)  # This initializes the driver.
            architectures = torch.cuda.get_arch_list()
    except Exception as error:  # RuntimeError, AssertionError or DeferredCudaCallError, by torch version.
        return _get_first_sentence(str(error))
    # Machine code runs on the later minor versions of its architecture.
    if any(f"sm_{major}{version}" in architectures for version in range(minor + 1)):
        return ""
    # PTX or ROCm may still work, and only launching a kernel tells. The context ends with the subprocess.
    command = [sys.executable, "-c", _KERNEL_PROBE, device]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"a test kernel did not finish in {_PROBE_TIMEOUT_SECONDS} s"
    if not probe.returncode:
        return ""
    reason = _get_first_sentence(probe.stdout) or f"a test kernel exited with status {probe.returncode}"
    return f"{reason} (compute capability {major}.{minor})"


def _get_first_sentence(text: str) -> str:
    return re.split(r"\.\s|\.$|\n", text.strip())[0]


def disable_tf32() -> None:
    """Make float32 on a GPU IEEE float32, for the whole process. By default cuDNN convolves in TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    # Since torch 2.9 these settings decide, and reading `allow_tf32` raises an error if it disagrees.
    for name in ("conv", "rnn"):
        if hasattr(cudnn, name):
            getattr(cudnn, name).fp32_precision = matmul.fp32_precision = "ieee"
