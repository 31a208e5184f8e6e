"""`fit --shots 10` from an empty cache, then `predict` and `score`: `python benchmarks/fitting.py`.

The datasets are found through FSODBENCH_SHARED. Times are wall-clock, for the whole command, on all cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import SHARED

import fsodbench
from fsodbench.cli.output import print_table
from fsodbench.data.export.writers import build_coco_document
from fsodbench.data.files import write_file

DATA = SHARED / "data"
HIT_CLASSES = ("Person", "Car", "Bicycle")
HIT_TEST_ALTITUDES = ("70", "90", "110", "130")


def run_command(home: Path, *arguments: object) -> tuple[dict, float]:
    start = time.perf_counter()
    line = [sys.executable, "-m", "fsodbench", *map(str, arguments), "--json"]
    process = subprocess.run(
        line, env=os.environ | {"FSODBENCH_HOME": str(home)}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(process.stdout), time.perf_counter() - start


def measure_dataset(name: str, seed: int, directory: Path) -> list[object]:
    options: list[object] = []
    if name == "hit_uav_val":
        # Adjacent frames are near-duplicates, so entire flights are held out, by the altitude in their names.
        frames = fsodbench.read_labels(DATA / name)[0].with_classes(HIT_CLASSES)
        test_indices = [
            index
            for index, frame in enumerate(frames.images)
            if frame.name.split("_")[1] in HIT_TEST_ALTITUDES
        ]
        test = frames.with_images(test_indices)
        (directory / "train.txt").write_text(
            "\n".join(frame.name for frame in frames.images if frame not in test.images)
        )
        options = ["--train", directory / "train.txt", "--classes", ",".join(HIT_CLASSES)]
    else:
        test = fsodbench.open_dataset(DATA / name).test
    model = directory / "model"
    detections = directory / "detections.json"
    truth = directory / "truth.json"
    write_file(truth, json.dumps(build_coco_document(test, test.objects, {})).encode())

    fit_result, fit_s = run_command(
        directory, "fit", DATA / name, "-o", model, "--shots", 10, "--seed", seed, *options
    )
    _, predict_s = run_command(
        directory, "predict", model, *(image.path for image in test.images), "-o", detections
    )
    scores, _ = run_command(directory, "score", truth, detections)
    estimate = "{:.0f} ({:.0f} to {:.0f})".format(
        *(100 * fit_result["estimate"][key] for key in ("ap50", "low", "high"))
    )
    timings = f"{fit_s:.0f}", f"{predict_s / len(test.images):.2f}"
    return [
        name,
        seed,
        fit_result["method"],
        fit_result["scale"]["input_px"],
        *timings,
        estimate,
        f"{100 * scores['ap50']:.1f}",
        len(test.images),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", default=["bccd", "nwpu_vhr10", "hit_uav_val"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    rows = []
    for name in arguments.datasets:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as directory:
                rows.append(measure_dataset(name, seed, Path(directory)))
            print(*rows[-1], file=sys.stderr)
    print_table(
        [
            "Dataset",
            "Seed",
            "Method",
            "Input px",
            "Fit s",
            "Predict s",
            "Estimate",
            "Test AP50",
            "Test images",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
