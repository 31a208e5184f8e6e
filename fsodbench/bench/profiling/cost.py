"""A model's inference cost: parameters, multiply-accumulates, time and memory."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from fsodbench.analysis.storage.flags import TIMING_COLUMNS
from fsodbench.bench.engine.graphs import WARMUP_CALLS
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.profiling.contention import time_alone
from fsodbench.methods.contract import FewShotDetector, Images, Support
from fsodbench.methods.ops.backend import Backend
from fsodbench.methods.ops.structures import map_tensors, move_tensors
from fsodbench.standalone.measurement import (
    MacCount,
    count_macs,
    count_parameters,
    measure_peak_bytes,
    time_call,
)

REVISION = 4
STUDY_THREADS = 1  # Independent of --workers and --threads, so that a study's rows are comparable.
_HEAD_PART = "fusion and head"  # One part, because at test time the head is folded into the fusion.


def summarize_latency(times_ms: Sequence[float]) -> dict[str, float]:
    median = float(np.median(times_ms))
    return {"latency_ms": median, "latency_p95_ms": float(np.percentile(times_ms, 95)), "fps": 1000 / median}


def time_encoding(predictor: Predictor, support: Support) -> float:
    """The time to encode `support`, in milliseconds. Creating `predictor` was the warm-up."""
    return time_call(partial(predictor.encode, support), predictor.runtime.device)


def _list_counted_parts(model: FewShotDetector) -> dict[str, nn.Module]:
    return {name: part for name, part in model.named_children() if name not in ("fusion", "head")}


def compute_part_costs(model: FewShotDetector, counts: Sequence[MacCount]) -> dict[str, dict[str, float]]:
    """Parameters and mean GMACs of each part; they sum to the model's totals."""
    parts = {
        name: {**count_parameters(part), "gmacs": float(np.mean([x.by_part[name] for x in counts])) / 1e9}
        for name, part in _list_counted_parts(model).items()
    }
    totals = {**count_parameters(model), "gmacs": float(np.mean([x.macs for x in counts])) / 1e9}
    return parts | {
        _HEAD_PART: {key: x - sum(part[key] for part in parts.values()) for key, x in totals.items()}
    }


def measure_cost(
    predictor: Predictor, support: Support, queries: Sequence[Images], repeats: int = 16
) -> dict[str, Any]:
    """One image at a time, from resized pixels to detections, with the supports encoded beforehand.

    The timings are None unless all of them were measured without contention.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(STUDY_THREADS)
    try:
        support_ms, is_uncontended = time_alone(partial(time_encoding, predictor, support))
        # After one contended timing all are discarded, so further repeats would be wasted.
        row = measure_detection_cost(predictor, support_ms, queries, repeats if is_uncontended else 1)[0]
    finally:
        torch.set_num_threads(thread_count)
    return clear_contended_timings(row | {"timed_alone": is_uncontended and row["timed_alone"]})


def clear_contended_timings(row: dict[str, Any]) -> dict[str, Any]:
    """`row` as `cost.csv` stores it: without timings, unless `timed_alone` is true."""
    return row if row["timed_alone"] else row | dict.fromkeys(TIMING_COLUMNS)


@torch.no_grad()
def measure_detection_cost(
    predictor: Predictor,
    support_ms: float,
    queries: Sequence[Images],
    repeats: int,
) -> tuple[dict[str, Any], list[MacCount]]:
    """A row of `cost.csv`, and each query's MAC count."""
    model, memory, runtime = predictor.model, predictor.memory, predictor.runtime
    queries = move_tensors(list(queries), runtime.device)
    # The default backend uses the operators that `count_macs` supports, with equal counts on every device.
    counts = [
        count_macs(partial(predictor.detect, images, Backend()), _list_counted_parts(model))
        for images in queries
    ]
    eager_calls = [partial(predictor.detect, images, runtime.select_backend()) for images in queries]
    working_bytes = max([measure_peak_bytes(call, runtime.device) for call in eager_calls])
    calls = [partial(predictor.detect, images) for images in queries]
    for call in calls * (WARMUP_CALLS + 1) if runtime.uses_graphs else ():
        call()
    times_ms, is_uncontended = time_alone(
        lambda: [time_call(call, runtime.device) for call in islice(cycle(calls), repeats)]
    )
    resident_tensors = list(model.state_dict().values())
    map_tensors((memory, predictor.tensor_cache.entries), resident_tensors.append)
    height, width = np.median([images.sizes[0] for images in queries], axis=0)
    return {
        "classes": len(memory.labels),
        "height": int(height),
        "width": int(width),
        **count_parameters(model),
        "gmacs": float(np.mean([x.macs for x in counts])) / 1e9,
        **summarize_latency(times_ms),
        "support_ms": support_ms,
        "peak_memory_mb": (working_bytes + sum(x.nbytes for x in resident_tensors)) / 2**20,
        "proposals": model.proposals,
        "device": runtime.describe_hardware(),
        "threads": torch.get_num_threads(),
        "precision": runtime.precision,
        "timed_alone": is_uncontended,
    }, counts
