"""What a real process prints on standard error, up to the end of the interpreter's shutdown."""

import json
import subprocess

import torch
from runner_cases import COMMAND

from fsodbench.bench.profiling.counting import count_fvcore_macs
from fsodbench.methods.contract import Boxes


def test_profile_command_prints_nothing_on_standard_error():
    options = "--method ffa --recipe tiny --classes 1 --repeats 1 --device cpu --cross-check --json"
    process = subprocess.run([*COMMAND, "profile", *options.split()], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert json.loads(process.stdout)["cross_check"]["fvcore_gmacs"] > 0


def test_importing_fvcore_leaves_torch_jit_unchanged():
    layer = torch.nn.Linear(3, 4)
    original = getattr(torch.jit, "script", None)

    def detect_objects():
        boxes = layer(torch.ones(2, 3))
        return [Boxes(boxes, boxes[:, 0], torch.zeros(2))]

    assert count_fvcore_macs(detect_objects, layer) == 2 * 3 * 4
    assert getattr(torch.jit, "script", None) is original
