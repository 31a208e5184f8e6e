"""Inference against the published implementations: `python benchmarks/inference.py`.

Every figure is CPU time in float32 on one thread. The implementations alternate in this process, so they
share its allocator settings. The R-CNN reference and the VOC images are found through FSODBENCH_SHARED. The
dense methods are trained first, unless the store already has them.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

import argparse
import runpy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from common import SHARED, run_jobs
from torch import Tensor, nn

from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime, keep_freed_memory
from fsodbench.bench.jobs.tasks import load_predictor
from fsodbench.bench.planning.plan import plan_study
from fsodbench.bench.profiling.profile import (
    disable_score_threshold,
    generate_noise_images,
    prepare_synthetic_target,
)
from fsodbench.cli.output import print_table
from fsodbench.data.transforms.augment import View
from fsodbench.methods.boxes import concatenate_boxes, postprocess_detections, select_top_boxes
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import BoxBatch, Boxes, Images, Memory, Support
from fsodbench.methods.fcos.detector import FCOS
from fsodbench.methods.fcos.targets import compute_cell_centres, decode_distances
from fsodbench.standalone.measurement import measure_peak_bytes
from fsodbench.store import Store

RUNTIME = Runtime("cpu", "fp32")
# Method, class count, image size and target ratio.
RCNN_CASES = [
    ("meta_rcnn", 20, (600, 1000), 2.0),
    ("ffa", 20, (600, 1000), 2.3),
    ("ffa", 80, (800, 1333), 3.0),
]
DENSE_METHODS = ("xqsa", "frw", "dana")
PUBLISHED_WAYS = 5
PUBLISHED_BATCH_SIZE = 8


def measure_median_seconds(functions: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Each function's median CPU time. Their calls alternate."""

    def measure_seconds(function: Callable[[], object]) -> float:
        start = time.process_time()
        function()
        return time.process_time() - start

    rounds = [[measure_seconds(function) for function in functions] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def measure_peak_mib(model: nn.Module, function: Callable[[], object]) -> int:
    """Weights, and all tensors that the first call of `function` allocates. That call is the warm-up."""
    weight_bytes = sum(x.nbytes for x in model.state_dict().values())
    return round((weight_bytes + measure_peak_bytes(function, "cpu")) / 2**20)


def format_timings(reference_seconds: float, seconds: float) -> list[str]:
    return [f"{value:.2f}" for value in (reference_seconds, seconds, reference_seconds / seconds)]


def measure_rcnn_rows(repeats: int) -> Iterator[list[object]]:
    """fsodbench also decodes and suppresses each class's boxes; the reference stops at its heads."""
    baseline = runpy.run_path(str(SHARED / "baseline" / "published_inference.py"))
    for method, class_count, size, target_ratio in RCNN_CASES:
        torch.manual_seed(0)
        reference = baseline["PublishedInference"](method, class_count).eval()
        settings = resolve_settings(method, "paper")
        model = disable_score_threshold(build_model(settings.parts, class_count))
        predictor = prepare_synthetic_target(model, settings, class_count, 10, RUNTIME).predictor
        functions = (
            partial(reference, torch.randn(1, 3, *size), baseline["random_boxes"](*size)),
            partial(predictor.detect, generate_noise_images(size)),
        )
        peak_mib = [measure_peak_mib(*pair) for pair in zip((reference, model), functions, strict=True)]
        timings = format_timings(*measure_median_seconds(functions, repeats))
        yield [f"{method}, {class_count} classes, {size[0]}x{size[1]}", *timings, target_ratio, *peak_mib]


def compute_candidates(model: FCOS, images: Images, memory: Memory) -> list[BoxBatch]:
    """Run the backbone once, then both towers for each class and level, with the levels innermost.

    Outside a `Predictor` the default backend is active, so these are PyTorch's ordinary operators.
    """
    query = model.backbone(images)
    candidates = []
    for class_memory in memory.split_classes(1):
        for level, maps in enumerate(model.aggregator(query, class_memory.aggregator)):
            probabilities, centerness = model.head.classify_cells(maps[0]).sigmoid().unbind(dim=2)
            centres = compute_cell_centres(maps.shape[-2:], model.backbone.strides[level], maps.device)
            boxes = decode_distances(centres, model.head.regress_distances(maps[0], level))
            is_kept = probabilities[0] > model.score_threshold
            scores = (probabilities * centerness).sqrt()[:, is_kept]
            candidates.append(BoxBatch(boxes[:, is_kept], scores, class_memory.labels.expand_as(scores)))
    return candidates


def postprocess_candidates(model: FCOS, images: Images, candidates: list[BoxBatch]) -> Boxes:
    level_count = len(model.backbone.strides)
    top_candidates = [
        select_top_boxes(concatenate_boxes(candidates[level::level_count]), 10 * model.max_detections)
        for level in range(level_count)
    ]
    detections: Boxes = postprocess_detections(
        concatenate_boxes(top_candidates), images, model.nms_iou, model.max_detections
    )[0]
    return detections


def detect_with_class_loop(model: FCOS, batch: list[Images], memory: Memory) -> list[Boxes]:
    return [
        postprocess_candidates(model, images, compute_candidates(model, images, memory)) for images in batch
    ]


def detect_as_published(model: FCOS, batch: list[Images], support: Support) -> list[Boxes]:
    """Each group of `PUBLISHED_WAYS` classes encodes its supports for this batch and reruns the backbone."""
    inputs: list[tuple[Images, list[BoxBatch]]] = [(images, []) for images in batch]
    for ways in torch.arange(len(support.labels)).split(PUBLISHED_WAYS):
        memory = model.encode(support.take(ways.tolist()))
        for images, candidates in inputs:
            candidates += compute_candidates(model, images, memory)
    return [postprocess_candidates(model, images, candidates) for images, candidates in inputs]


def detect_with_predictor(predictor: Predictor, batch: list[Images]) -> list[Boxes]:
    return [predictor.detect(images)[0] for images in batch]


def format_match_count(actual: list[Boxes], expected: list[Boxes]) -> str:
    """The number of `expected` detections that are in `actual`, within 0.1 pixels and 0.001 of score."""

    def scale_by_tolerance(detections: Boxes) -> Tensor:
        return torch.column_stack([detections.boxes / 0.1, detections.scores / 0.001, 2 * detections.labels])

    is_matched = torch.cat(
        [
            (torch.cdist(*map(scale_by_tolerance, pair), p=torch.inf) < 1).any(dim=1)
            for pair in zip(expected, actual, strict=True)
        ]
    )
    return f"{int(is_matched.sum())} of {len(is_matched)}"


def measure_dense_rows(data: Path, repeats: int) -> Iterator[list[object]]:
    # The published head, whose towers run for each class, at the `laptop` recipe's width.
    head = {"kind": "towers", "width": 64, "kernels": [1, 3], "groups": 0, "stride_units": True}
    fcos = {"head": head, "base": {"ways": 6}, "finetune": {"ways": 8}}
    study = {"recipe": "laptop", "shots": [10], "seeds": [0], "dataset": {"name": "voc", "splits": ["1"]}}
    settings = {"laptop": {"detectors": {"fcos": fcos}}}
    plan = plan_study(study | {"methods": list(DENSE_METHODS), "settings": settings}, data)
    for run in plan.profiled_runs:
        jobs = plan.runs[run]
        with torch.enable_grad():
            run_jobs(jobs.trainings, plan.runtime)
        model_directory = Store().get_job_directory(jobs.last_training.key)
        predictor, support = load_predictor(jobs.inference, model_directory, RUNTIME, use_cache=False)
        batch = [
            predictor.loader.load_images([View.from_image(image, predictor.query_size)])
            for image in plan.data.splits[run.split].test.images[:PUBLISHED_BATCH_SIZE]
        ]
        detect = partial(detect_with_predictor, predictor, batch)
        for name, target_ratio, detect_reference in (
            ("published", 2.0, partial(detect_as_published, predictor.model, batch, support)),
            ("plain loop", 1.5, partial(detect_with_class_loop, predictor.model, batch, predictor.memory)),
        ):
            matches = format_match_count(detect(), detect_reference())  # This is also the warm-up.
            batch_seconds = measure_median_seconds([detect_reference, detect], repeats)
            timings = format_timings(*(seconds / len(batch) for seconds in batch_seconds))
            case = f"{run.method}, {len(support.labels)} classes, against the {name}"
            yield [case, *timings, target_ratio, matches]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rcnn", "dense"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=SHARED / "data" / "voc2007_subset")
    arguments = parser.parse_args()
    if arguments.only != "dense" and not (SHARED / "baseline").is_dir():
        parser.error(f"{SHARED} has no baseline directory; set FSODBENCH_SHARED.")
    keep_freed_memory()
    header = ["Case", "Reference (s)", "fsodbench (s)", "Ratio", "Target"]
    if arguments.only != "dense":
        print_table([*header, "Reference (MiB)", "fsodbench (MiB)"], measure_rcnn_rows(arguments.repeats))
    if arguments.only != "rcnn":
        rows = measure_dense_rows(arguments.data, arguments.repeats)
        print_table([*header, "Same detections"], rows)
    print(RUNTIME.describe_environment())


if __name__ == "__main__":
    main()
