"""Times ultrafast-pycocotools for `scoring.py`.

Usage: python ultrafast_reference.py TRUTH.json DETECTIONS.npy MAX_DETECTIONS

Prints the minimum CPU seconds of five evaluations, and the AP. Without arguments it only checks the imports.
"""

import contextlib
import io
import json
import sys
import time
import timeit

import numpy as np
from ultrafast_pycocotools import COCO, COCOeval


def measure_evaluation(truth_path, detections_path, max_detections):
    truth = COCO(truth_path)
    detections = np.load(detections_path)
    results = []

    def evaluate_detections():
        evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
        evaluation.params.maxDets = [int(max_detections)]  # One limit, as in fsodbench; its default is three.
        evaluation.evaluate()
        evaluation.accumulate()
        precision = evaluation.eval["precision"][:, :, :, 0, -1]
        results.append(float(precision[precision >= 0].mean()))

    # timeit disables the garbage collector, which is enabled when fsodbench is timed.
    seconds = timeit.repeat(evaluate_detections, "import gc; gc.enable()", time.process_time, 5, number=1)
    return min(seconds), results[0]


if __name__ == "__main__" and len(sys.argv) > 1:
    with contextlib.redirect_stdout(io.StringIO()):
        measured = measure_evaluation(*sys.argv[1:])
    print(json.dumps(measured))
