"""Running an exported graph in ONNX Runtime, in another interpreter: it has no build for Python 3.15."""

import os
import subprocess

import numpy as np
import pytest

from fsodbench.types import Detections

_SCRIPT = """
import sys
import numpy as np
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
outputs = [x for image in np.load(sys.argv[2]).values() for x in session.run(None, {"image": image})]
np.savez(sys.argv[2], *outputs)
"""


def get_onnx_runtime_python():
    """The interpreter that has ONNX Runtime, or else skip the test."""
    return os.environ.get("ONNXRUNTIME_PYTHON") or pytest.skip("needs ONNXRUNTIME_PYTHON; `make test-onnx`")


def run_onnx_runtime(path, images):
    """The boxes, scores and labels of each image."""
    np.savez(arrays_path := path.with_suffix(".npz"), *images)
    subprocess.run([get_onnx_runtime_python(), "-c", _SCRIPT, path, arrays_path], check=True)
    with np.load(arrays_path) as archive:
        arrays = list(archive.values())
    return [arrays[start : start + 3] for start in range(0, len(arrays), 3)]


def collect_detections(outputs):
    return Detections.concatenate(
        [
            Detections.of([index] * len(boxes), labels, boxes, scores)
            for index, (boxes, scores, labels) in enumerate(outputs)
        ]
    )
