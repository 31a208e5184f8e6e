"""Scoring speed against the reference evaluators, on generated detections: `python benchmarks/scoring.py`.

Every figure is CPU time on one thread. Needs the `benchmark` extra. ultrafast-pycocotools has no wheel for
Python 3.15, so `--python` names an interpreter that has it.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", RAYON_NUM_THREADS="1")

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from usage import measure_process

import fsodbench
from fsodbench.analysis.metrics.matching import choose_max_detections
from fsodbench.analysis.metrics.reference_evaluators import build_coco_dataset
from fsodbench.analysis.stats.bootstrap import RESAMPLE_COUNT
from fsodbench.cli.output import print_table
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

# Images, classes, classes in an image, objects and detections in an image, image side, median object side.
CASES = {"coco": (5000, 80, 3, 7.4, 100, 640, 60), "aerial": (500, 15, 2, 300, 1000, 2048, 20)}
PYCOCOTOOLS = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.params.maxDets[-1] = int(sys.argv[3])
evaluation.evaluate()
evaluation.accumulate()
precision = evaluation.eval["precision"][:, :, :, 0, -1]
print(precision[precision >= 0].mean())
"""


def generate_case(case: str, scale: int = 1) -> tuple[ImageSet, Detections, Detections]:
    """A truth and two detectors' output: three detections for most objects, and false positives."""
    images, classes, classes_per_image, objects, detections, side, object_side = CASES[case]
    images *= scale
    rng = np.random.default_rng(0)
    frequency = 1 / np.arange(1, classes + 1)
    present = rng.choice(classes, (images, classes_per_image), p=frequency / frequency.sum())

    def sample_boxes(count: int) -> np.ndarray:
        size = (object_side * rng.lognormal(0, 0.7, (count, 1)) * rng.lognormal(0, 0.2, (count, 2))).clip(
            4, side
        )
        corner = rng.random((count, 2)) * (side - size)
        return np.hstack([corner, corner + size]).round(2)

    image = np.sort(rng.integers(images, size=int(images * objects)))
    rows = Objects.of(
        image, present[image, rng.integers(classes_per_image, size=len(image))], sample_boxes(len(image))
    )
    infos = tuple(ImageInfo(i, f"{i}.jpg", side, side) for i in range(images))
    truth = ImageSet(tuple(f"class {label}" for label in range(classes)), infos, rows)

    def sample_detections() -> Detections:
        detected = rows[np.repeat(np.flatnonzero(rng.random(len(rows)) < 0.8), 3)]
        size = np.tile(detected.boxes[:, 2:] - detected.boxes[:, :2], 2)
        jittered = detected.boxes + size * rng.normal(0, 0.1, size.shape).clip(-0.4, 0.4)
        false_positive_count = images * detections - len(detected)
        unsorted = Detections.of(
            np.append(detected.image, rng.integers(images, size=false_positive_count)),
            np.append(detected.label, rng.integers(classes, size=false_positive_count)),
            np.vstack([jittered.round(2), sample_boxes(false_positive_count)]),
            np.append(rng.beta(2, 2, len(detected)), rng.beta(1, 8, false_positive_count)).round(5),
        )
        return unsorted[np.lexsort((-unsorted.score, unsorted.image))]

    return truth, sample_detections(), sample_detections()


def measure_min_cpu_time(*functions: Callable[[], Any], repeats: int = 5) -> list[tuple[float, Any]]:
    """Each function's minimum CPU time over interleaved calls, and its result."""
    best: list[tuple[float, Any]] = [(np.inf, None)] * len(functions)
    for _ in range(repeats):
        for i, function in enumerate(functions):
            start = time.process_time()
            result = function()
            best[i] = min(best[i][0], time.process_time() - start), result
    return best


def run_ultrafast(python: str, *arguments: object) -> str:
    """The output of `ultrafast_reference.py` under the interpreter `python`."""
    command = [python, Path(__file__).with_name("ultrafast_reference.py"), *map(str, arguments)]
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        sys.exit(f"{python} cannot run ultrafast-pycocotools; give --python an interpreter that has it.")


def compare_with_references(case: str, directory: Path, python: str) -> list[list[str]]:
    truth, first, second = generate_case(case)
    max_detections = choose_max_detections(truth) or 10_000
    dataset = build_coco_dataset(truth, truth.objects.area_px)
    dataset["categories"] = [{"id": label, "name": name} for label, name in enumerate(truth.classes)]
    dataset["images"] = [
        {"id": i.id, "file_name": i.name, "width": i.width, "height": i.height} for i in truth.images
    ]
    xywh = np.hstack([first.boxes[:, :2], (first.boxes[:, 2:] - first.boxes[:, :2]).round(2)])
    first.boxes[:, 2:] = xywh[:, :2] + xywh[:, 2:]
    files = [directory / name for name in ("truth.json", "detections.json")]
    columns = zip(
        first.image.tolist(), first.label.tolist(), xywh.tolist(), first.score.tolist(), strict=True
    )
    keys = ("image_id", "category_id", "bbox", "score")
    files[0].write_text(json.dumps(dataset))
    files[1].write_text(json.dumps([dict(zip(keys, row, strict=True)) for row in columns]))
    np.save(
        array_path := directory / "detections.npy",
        np.column_stack([first.image, xywh, first.score, first.label]),
    )

    def format_row(task: str, fsodbench_s: float, reference_s: float, name: str, target: int) -> list[str]:
        return [
            case,
            task,
            f"{fsodbench_s:.3f} s",
            f"{reference_s:.3f} s",
            name,
            f"{reference_s / fsodbench_s:.1f}x",
            f"{target}x",
        ]

    ultrafast_s, ultrafast_ap = json.loads(run_ultrafast(python, files[0], array_path, max_detections))
    ((arrays_s, ap),) = measure_min_cpu_time(lambda: fsodbench.score(truth, first)["ap"])
    ((bootstrap_s, _),) = measure_min_cpu_time(
        lambda: fsodbench.compare_files(truth, first, second), repeats=2
    )
    rows = [
        format_row("from arrays", arrays_s, ultrafast_s, "ultrafast-pycocotools", 2),
        format_row(
            "paired bootstrap",
            bootstrap_s,
            2 * RESAMPLE_COUNT * ultrafast_s,
            f"{2 * RESAMPLE_COUNT:,} times that",
            50,
        ),
    ]
    measurements = [measure_process("-m", "fsodbench", "score", *files, "--json") for _ in range(3)]
    output, _, command_s, memory = min(measurements, key=lambda usage: usage.cpu_s)
    pycocotools_output, _, pycocotools_s, pycocotools_memory = measure_process(
        "-c", PYCOCOTOOLS, *files, max_detections
    )
    rows.append(format_row("`score` command", command_s, pycocotools_s, "pycocotools", 20))
    rows.append(
        [
            case,
            "its peak memory",
            f"{memory:.0f} MiB",
            f"{pycocotools_memory:.0f} MiB",
            "pycocotools",
            "",
            "1 GiB",
        ]
    )
    memory = measure_process("-m", "fsodbench", "compare", *files, files[1]).peak_mib
    rows.append([case, "peak memory of `compare`", f"{memory:.0f} MiB", "", "", "", "1 GiB"])
    np.testing.assert_allclose(
        [ultrafast_ap, json.loads(output)["ap"], float(pycocotools_output.split()[-1])], ap, atol=1e-9, rtol=0
    )

    large = generate_case(case, scale=10)[:2]
    (small_s, _), (large_s, _) = measure_min_cpu_time(
        lambda: fsodbench.score(truth, first), lambda: fsodbench.score(*large)
    )
    rows.append(
        [
            case,
            "ten times the images",
            f"{large_s:.3f} s",
            "",
            "",
            f"{large_s / small_s:.1f}x the time",
            "12x",
        ]
    )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, help="Default: all.")
    parser.add_argument("--python", default=sys.executable, help="An interpreter with ultrafast-pycocotools.")
    arguments = parser.parse_args()
    run_ultrafast(arguments.python)
    cases = [arguments.case] if arguments.case else CASES
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            row for name in cases for row in compare_with_references(name, Path(directory), arguments.python)
        ]
    print_table(["case", "task", "fsodbench", "reference", "", "ratio", "target"], rows)


if __name__ == "__main__":
    main()
