"""Choosing a device and its arithmetic, with mocked GPUs."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from fsodbench.bench.engine import runtime
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.execution.workers import WorkerConfig
from fsodbench.errors import UserError
from fsodbench.standalone import devices

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update it.\nMore text."
)
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nMore text."


@pytest.fixture
def mock_gpus(monkeypatch):
    """Installs GPUs of the given compute capabilities, and returns the list of those that ran a test kernel.

    A capability of None stands for an old driver. The build has PTX for 12.0, so later GPUs work too.
    """

    def install_gpus(*capabilities):
        probed_devices = []

        def get_capability(device):
            if (capability := capabilities[torch.device(device).index]) is None:
                raise RuntimeError(OLD_DRIVER)
            return capability

        def run_probe(command, **_):
            probed_devices.append(command[-1])
            return SimpleNamespace(returncode=int(get_capability(command[-1]) < (12, 0)), stdout=NO_KERNEL)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90", "compute_120"])
        monkeypatch.setattr(devices, "subprocess", SimpleNamespace(run=run_probe))
        return probed_devices

    for cached in (caches := (devices.probe_gpu, runtime._warn_once)):
        cached.cache_clear()
    yield install_gpus
    for cached in caches:
        cached.cache_clear()


@pytest.mark.parametrize(
    ("capability", "reason"),
    [(None, "driver on your system is too old"), ((6, 1), "no kernel image"), ((7, 0), "capability 7.0")],
)
def test_auto_falls_back_to_the_cpu_and_explicit_cuda_is_an_error(mock_gpus, capsys, capability, reason):
    mock_gpus(capability)
    assert Runtime.from_options() == Runtime.from_options() == Runtime.from_options("cpu")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Using the CPU") and reason in line
    for device in ("cuda", "cuda:0"):
        with pytest.raises(UserError, match=f"--device {device}: .*{reason}.*--device cpu"):
            Runtime.from_options(device)


@pytest.mark.parametrize(
    ("capabilities", "precision", "expected_devices", "expected_probes"),
    [
        ([(9, 0), (8, 9)], "bf16", ["cuda:0", "cuda:1"], []),
        ([(9, 0), (7, 5)], "fp32", ["cuda:0", "cuda:1"], []),
        ([(13, 0)], "bf16", ["cuda:0"], ["cuda:0"]),
        ([(8, 0), (6, 1), (8, 0)], "bf16", ["cuda:0", "cuda:2"], ["cuda:1"]),
        ([(6, 1), (8, 0)], "bf16", ["cuda:1"], ["cuda:0"]),
    ],
)
def test_workers_get_only_usable_gpus(mock_gpus, capabilities, precision, expected_devices, expected_probes):
    probed_devices = mock_gpus(*capabilities)
    selected_runtime = Runtime.from_options()
    assert [
        worker.device for worker in WorkerConfig.from_options(selected_runtime).runtimes
    ] == expected_devices
    assert (selected_runtime.precision, probed_devices) == (precision, expected_probes)


def test_no_warning_without_a_gpu_or_with_explicit_cpu(mock_gpus, capsys):
    mock_gpus()
    assert Runtime.from_options().device == "cpu"
    with pytest.raises(UserError, match="There is no device 'cuda' here"):
        Runtime.from_options("cuda")
    probed_devices = mock_gpus((6, 1))
    assert (Runtime.from_options("cpu").device, probed_devices, capsys.readouterr().err) == ("cpu", [], "")


def test_kernel_probe_passes_on_a_valid_device_and_prints_the_error_otherwise(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["-c", "cpu"])
    exec(devices._KERNEL_PROBE, {})
    monkeypatch.setattr("sys.argv", ["-c", "nonexistent"])
    with pytest.raises(SystemExit, match="1"):
        exec(devices._KERNEL_PROBE, {})
    assert "nonexistent" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
def test_fp32_on_a_gpu_disables_tf32_and_records_the_setting(monkeypatch):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    cudnn.allow_tf32 = matmul.allow_tf32 = True
    monkeypatch.setattr(runtime, "_get_gpu_name", lambda device: "A GPU")
    with (gpu := Runtime("cuda", "fp32")).activate():
        pass
    assert (cudnn.conv.fp32_precision, matmul.fp32_precision) == ("ieee", "ieee")
    assert not cudnn.allow_tf32 and not matmul.allow_tf32
    assert gpu.describe_environment().items() >= {"precision": "fp32", "tf32": False}.items()


@pytest.mark.gpu
def test_gpu_float32_convolution_has_float32_accuracy():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    torch.backends.cudnn.allow_tf32 = True
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(8, 256, side, side, generator=generator) for side in (32, 3))
    with Runtime.from_options("cuda", "fp32").activate():
        actual = torch.conv2d(x.cuda(), weight.cuda()).cpu()
    # TF32's errors are about 0.05 here.
    torch.testing.assert_close(actual.double(), torch.conv2d(x.double(), weight.double()), rtol=0, atol=2e-3)


@pytest.mark.gpu
def test_choosing_a_gpu_creates_no_cuda_context():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    script = (
        "import torch; from fsodbench.bench.engine.runtime import Runtime; "
        "print(Runtime.from_options().device, "
        "any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["cuda", "False"]
