"""Correctness and speed on a GPU: `python benchmarks/gpu.py --out DIR` writes DIR/gpu.json.

It runs offline, on generated images and random weights, and needs pytest. The golden outputs and the baseline
are found through FSODBENCH_SHARED, and are skipped without it. Without a GPU only the checks run, on the CPU.

| Section | Measures |
|---|---|
| `checks` | Golden parity, CUDA graphs against eager losses and gradients, and an overfitting run |
| `inference` | One image in bfloat16 beside the published arrangement, which gets bfloat16 too |
| `training` | A step of the real training loop, with its input, alone and with 8 seeds at once |
| `study` | `fsodbench run voc-laptop` from an empty cache; with `--data`, on real images and weights |
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from common import SHARED
from gpu_inputs import write_dataset
from torch.profiler import ProfilerActivity, profile

from fsodbench.bench.engine.inputs.precompute import list_missing_inputs, precompute_features
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.stages import TrainingSpec, initialise_weights, train_stage
from fsodbench.bench.engine.threads import ProgressCallback, run_in_threads
from fsodbench.bench.planning.plan import plan_study
from fsodbench.bench.profiling.profile import (
    disable_score_threshold,
    generate_noise_images,
    prepare_synthetic_target,
)
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.ops.structures import move_tensors
from fsodbench.standalone.measurement import time_call

ROOT = Path(__file__).resolve().parents[1]
Row = dict[str, Any]
# Method, recipe, classes, image size, and the target ratio if there is a baseline.
INFERENCE_CASES = [
    ("meta_rcnn", "paper", 20, (600, 1000), 3),
    ("ffa", "paper", 20, (600, 1000), 5),
    ("ffa", "paper", 80, (800, 1333), 8),
    ("xqsa", "paper", 20, (512, 512), None),
    ("ffa", "laptop", 20, (336, 448), None),
    ("proto_rcnn", "laptop", 20, (336, 448), None),
]
# Method, recipe, seeds at once, warm-up steps, timed steps, and the target in milliseconds for each seed.
TRAINING_CASES = [
    ("ffa", "laptop", 1, 200, 400, 4),
    ("ffa", "laptop", 8, 400, 400, 1.5),
    ("xqsa", "laptop", 1, 200, 400, None),
    ("proto_rcnn", "laptop", 1, 200, 400, None),
    ("ffa", "paper", 1, 300, 150, 50),
    ("xqsa", "paper", 1, 100, 100, None),
]
PROFILED_STEPS = 50
IMAGE_COUNT = 577


def run_checks(runtime: Runtime, directory: Path) -> Iterator[Row]:
    report = directory / "checks.xml"
    tests = ["tests/golden/test_models.py", "tests/bench/test_graphs.py"]
    options = ["-m", "not gpu"] if runtime.device == "cpu" else ["-m", "gpu"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *tests,
        *options,
        f"--junitxml={report}",
        "-o",
        "junit_family=xunit1",
    ]
    subprocess.run(command, cwd=ROOT, check=False)
    for case in ElementTree.parse(report).iter("testcase"):
        outcomes = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        figures = {item.attrib["name"]: float(item.attrib["value"]) for item in case.iter("property")}
        yield {"test": case.attrib["name"], "outcome": outcomes[0] if outcomes else "passed", **figures}


def summarise_trace(trace: profile, call_count: int) -> Row:
    """For one call: the sum of its kernels' times, their number, and the host's waits for the device."""
    events = trace.profiler.kineto_results.events()
    kernels = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    syncs = sum(event.name() in ("cudaStreamSynchronize", "cudaEventSynchronize") for event in events)
    busy_ms = sum(event.duration_ns() for event in kernels) / 1e6
    totals = {"busy_ms": busy_ms, "kernels": len(kernels), "syncs": syncs}
    return {name: round(total / call_count, 2) for name, total in totals.items()}


def measure_call(call: Callable[[], object], runtime: Runtime) -> Row:
    times_ms = [time_call(call, runtime.device) for _ in range(35)][5:]
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(5):
            time_call(call, runtime.device)
    return {"wall_ms": round(statistics.median(times_ms), 2), **summarise_trace(trace, 5)}


@torch.no_grad()
def measure_inference(runtime: Runtime) -> Iterator[Row]:
    """fsodbench also decodes and suppresses every class's boxes; the baseline stops at its heads."""
    baseline_path = SHARED / "baseline" / "published_inference.py"
    baseline = runpy.run_path(str(baseline_path)) if baseline_path.exists() else None
    for method, recipe, class_count, size, target in INFERENCE_CASES:
        settings = resolve_settings(method, recipe)
        model = disable_score_threshold(build_model(settings.parts, class_count))
        predictor = prepare_synthetic_target(model, settings, class_count, 10, runtime).predictor
        images = move_tensors(generate_noise_images(size), runtime.device)
        row: Row = {"method": method, "recipe": recipe, "classes": class_count, "size": size}
        row |= measure_call(partial(predictor.detect, images), runtime)
        if baseline and target:
            torch.manual_seed(0)
            published = baseline["PublishedInference"](method, class_count).eval().to(runtime.device)
            inputs = move_tensors((torch.randn(1, 3, *size), baseline["random_boxes"](*size)), runtime.device)
            with torch.autocast("cuda", torch.bfloat16):
                row["baseline"] = measure_call(partial(published, *inputs), runtime)
            row |= {"ratio": round(row["baseline"]["wall_ms"] / row["wall_ms"], 2), "target_ratio": target}
        yield row


def write_study(directory: Path) -> Path:
    """`voc-laptop` with random weights."""
    text = (ROOT / "bench" / "voc-laptop.toml").read_text(encoding="utf-8")
    for table in ("laptop", "paper.detectors.rcnn", "paper.detectors.fcos"):
        text += f'\n[settings.{table}.backbone]\nweights = "random"\n'
    path = directory / "voc-laptop.toml"
    path.write_text(text, encoding="utf-8")
    return path


def measure_training(runtime: Runtime, directory: Path, data: Path) -> Iterator[Row]:
    for method, recipe, seed_count, warmup_steps, timed_steps, target in TRAINING_CASES:
        plan = plan_study(write_study(directory), data, methods=[method], recipe=recipe, seeds=[0])
        spec = next(iter(plan.runs.values())).trainings[0].task.spec
        # Random weights diverge at the papers' learning rates, which do not affect the time.
        schedule = replace(spec.stage.schedule, steps=warmup_steps + timed_steps + PROFILED_STEPS, lr=1e-5)
        specs = [
            replace(spec, stage=replace(spec.stage, schedule=schedule), seed=seed)
            for seed in range(seed_count)
        ]
        if trunk := plan.variants[method].trunk:
            inputs = (model_input for spec in specs for model_input in spec.list_inputs())
            precompute_features(trunk, list_missing_inputs(trunk, inputs, runtime), runtime)
        row = {"method": method, "recipe": recipe, "stage": "base", "seeds": seed_count, "target_ms": target}
        yield row | time_steps(specs, warmup_steps, timed_steps, runtime)


def time_steps(specs: list[TrainingSpec], warmup_steps: int, timed_steps: int, runtime: Runtime) -> Row:
    """The wall time of all the trainings' timed steps, divided by their number. A lone one is also traced."""
    times: list[float] = [time.perf_counter()]
    barrier = threading.Barrier(len(specs), lambda: times.append(time.perf_counter()), timeout=120)
    weights = initialise_weights(specs[0], runtime)
    trace = profile(activities=[ProfilerActivity.CUDA])

    def train_seed(spec: TrainingSpec, _: ProgressCallback) -> None:
        def mark_progress(completed: float, total: int) -> None:
            if completed in (warmup_steps, warmup_steps + timed_steps):
                barrier.wait()
            if completed == warmup_steps + timed_steps and len(specs) == 1:
                stack.enter_context(trace)
            if completed == total:
                stack.close()

        with ExitStack() as stack:
            train_stage(spec, weights, runtime, mark_progress)

    run_in_threads([partial(train_seed, spec) for spec in specs], runtime.device)
    row = {
        "wall_ms": round(1000 * (times[2] - times[1]) / timed_steps / len(specs), 2),
        "warmup_s": round(times[1] - times[0], 1),
    }
    return row | (summarise_trace(trace, PROFILED_STEPS) if len(specs) == 1 else {})


def measure_study(directory: Path, study: Path | str, data: Path, is_generated: bool) -> Iterator[Row]:
    command = [
        sys.executable,
        "-m",
        "fsodbench",
        "run",
        study,
        "--data",
        data,
        "--out",
        directory / "results",
        "--json",
    ]
    environment = os.environ | {"FSODBENCH_HOME": str(directory / "study-home")}
    start = time.perf_counter()
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
    row = {
        "data": "generated" if is_generated else data.name,
        "seconds": round(time.perf_counter() - start, 1),
    }
    yield row | {
        "target_seconds": 90,
        "exit_status": process.returncode,
        "output": json.loads(process.stdout or "null"),
    }


def main() -> None:
    sections = ["checks", "inference", "training", "study"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--data", type=Path, help="a VOC directory for the study; it needs DINOv2's weights")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    runtime = Runtime.from_options()
    results: Row = {"environment": runtime.describe_environment()}
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["FSODBENCH_HOME"] = str(directory / "home")
        data = directory / "data"
        for section in arguments.only:
            if runtime.device == "cpu" and section != "checks":
                results[section] = "skipped: there is no GPU"
                continue
            if section in ("training", "study") and not data.exists():
                write_dataset(data, IMAGE_COUNT)
            study = "voc-laptop" if arguments.data else write_study(directory)
            rows = {
                "checks": run_checks(runtime, directory),
                "inference": measure_inference(runtime),
                "training": measure_training(runtime, directory, data),
                "study": measure_study(directory, study, arguments.data or data, not arguments.data),
            }[section]
            results[section] = []
            for row in rows:
                results[section].append(row)
                if section != "checks":
                    print(json.dumps(row), flush=True)
                results["seconds"] = round(time.perf_counter() - start)
                (arguments.out / "gpu.json").write_text(json.dumps(results, indent=1) + "\n")
    (arguments.out / "gpu.json").write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(any(row["outcome"] in ("failure", "error") for row in results.get("checks", ())))


if __name__ == "__main__":
    main()
