"""Results directories with synthetic values, for testing reports."""

import json
from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pandas as pd
from PIL import Image

from fsodbench.analysis.compare import write_paired_differences
from fsodbench.analysis.metrics.protocol import Protocol
from fsodbench.analysis.storage.results import Results, StudyInfo
from fsodbench.data.sampling.splits import get_named_split
from fsodbench.data.scenes import write_scenes

PROTOCOL = Protocol(
    "0f3a", 200, "drawn", "coco", 100, "box", ("small", "medium", "large"), (32.0, 96.0),
    "ignore", "whole-set", "laptop", "dinov2", False,
)  # fmt: skip
SIZE_OFFSETS = {"all": 0.0, "small": -0.2, "medium": 0.05, "large": 0.15}
ERROR_TYPES = ("missed", "wrong_class_base", "wrong_class_novel", "poor_box", "duplicate", "background")
MARKUP_NAMES = ("NA", "1", "=SUM(A1)", "<b>x</b>", "a_b & c", "$x^2$ 5% #1", "[a]|*b*\\", "café {~}")


def get_paper_split(dataset, name="1"):
    split = get_named_split(dataset, name)
    return {"base": split.base, "novel": split.novel}


def make_results(
    directory, methods=("meta_rcnn", "ffa"), shots=(10,), seeds=(0, 1, 2), protocol=None, **info
):
    """Write `study.json` and `scores.csv`.

    The i-th method's novel AP50 is 0.4 + 0.05 i + 0.01 seed + shots / 100 + SIZE_OFFSETS[size].
    """
    splits = {"1": {"base": ("cat", "dog"), "novel": ("bird", "bus")}}
    info = {"name": directory.name, "dataset": "toy", "splits": splits} | info
    protocol = replace(PROTOCOL, **protocol or {})
    results = Results(directory)
    results.write_info(StudyInfo(methods=methods, shots=shots, seeds=seeds, protocol=protocol, **info))
    rows = [
        {
            "method": method,
            "dataset": info["dataset"],
            "split": split,
            "shots": shot_count,
            "seed": seed,
            "base_seed": 0,
            "group": group,
            "size": size,
            "metric": metric,
            "value": (
                0.4
                + 0.05 * i
                + 0.01 * seed
                + (0.2 if shot_count == "all" else shot_count / 100)
                + SIZE_OFFSETS[size]
            )
            * (1 if metric == "ap50" else 0.5)
            + 0.05 * (group == "base"),
            "objects": 300 if size == "all" else 100,
            "source": "measured",
        }
        for (i, method), split, shot_count, seed in product(enumerate(methods), info["splits"], shots, seeds)
        for group, size, metric in product(("base", "novel"), SIZE_OFFSETS, ("ap50", "ap"))
    ]
    results.write_table("scores", pd.DataFrame(rows))
    return results


def edit_table(results, name, transform):
    results.write_table(name, transform(results.read_table(name)))


def add_paired(results, verdict="better", base_seeds=1):
    """Write every pair in both directions; `verdict` is that of the later method."""
    info = results.info
    margin = 0.02 if verdict == "better" else 0.2
    rows = [
        {
            "method": method,
            "baseline": baseline,
            "split": split,
            "shots": shots,
            "group": group,
            "size": size,
            "metric": metric,
            "difference": 0.05 * (j - i),
            "low": 0.05 * (j - i) - margin,
            "high": 0.05 * (j - i) + margin,
            "seeds": len(info.seeds),
            "base_seeds": base_seeds,
            "seeds_won": len(info.seeds),
            "p_holm": margin,
            "verdict": "worse" if verdict == "better" and j < i else verdict,
            "seeds_needed": None if verdict == "better" else 12,
            "scope": "over base trainings" if base_seeds > 1 else "for these base models",
        }
        for (i, baseline), (j, method) in permutations(enumerate(info.methods), 2)
        for split, shots, group, size in product(info.splits, info.shots, ("base", "novel"), SIZE_OFFSETS)
        for metric in ("ap50", "ap")
    ]
    results.write_table("paired", pd.DataFrame(rows))


def add_cost(results, classes=(4,)):
    info = results.info
    rows = [
        {
            "method": method,
            "dataset": info.dataset,
            "split": next(iter(info.splits)),
            "shots": info.shots[-1],
            "classes": count,
            "height": 256,
            "width": 320,
            "params_total": 12e6 + i * 1e6,
            "params_trainable": 1e6 * (i + 1),
            "gmacs": count + i,
            "latency_ms": 50.0 * (i + 1),
            "latency_p95_ms": 60.0 * (i + 1),
            "fps": 20 / (i + 1),
            "support_ms": 300,
            "peak_memory_mb": 512,
            "proposals": None,
            "device": "Toy CPU",
            "threads": 1,
            "precision": "fp32",
        }
        for (i, method), count in product(enumerate(info.methods), classes)
    ]
    results.write_table("cost", pd.DataFrame(rows))


def add_details(results):
    """Write class scores, errors, learning curves, map scores and cross-level attention."""
    info = results.info
    rng = np.random.default_rng(0)
    scores = results.read_table("scores")
    names = pd.DataFrame(
        [
            (split, group, name)
            for split, groups in info.splits.items()
            for group in groups
            for name in groups[group]
        ],
        columns=["split", "group", "class"],
    )
    results.write_table("class_scores", scores.merge(names))
    errors = scores[scores["metric"] == "ap50"].merge(pd.DataFrame({"error": ERROR_TYPES}), how="cross")
    ap50_lost = np.where(errors["error"] == "poor_box", 0.2, rng.uniform(0, 0.1, len(errors)))
    results.write_table(
        "errors", errors.drop(columns=["metric", "value"]).assign(count=7, ap50_lost=ap50_lost)
    )
    runs = scores[["method", "split", "shots", "seed"]].drop_duplicates()
    curves = runs.merge(
        pd.DataFrame(product(("base", "finetune"), range(0, 500, 10)), columns=["stage", "step"]), how="cross"
    )
    curves["loss"] = 0.4 + curves["method"].map(info.methods.index) / 5 + np.exp(-curves["step"] / 90)
    curves["loss"] -= curves["step"] * (curves["method"] == info.methods[-1]) / 2000
    curves["shots"] = curves["shots"].astype(object).where(curves["stage"] != "base")
    results.write_table("curves", curves)
    results.write_table(
        "map_scores", runs.assign(kind="attention", inside=0.4, chance=0.1, other_class=0.2, maps=20)
    )
    levels = pd.DataFrame(product((8, 16, 32), repeat=2), columns=["query_stride", "support_stride"])
    levels["share"] = np.where(levels["query_stride"] == levels["support_stride"], 0.6, 0.2)
    results.write_table("level_draw", runs[runs["method"] == info.methods[-1]].merge(levels, how="cross"))


def add_heatmaps(results, examples=2):
    """Write maps that peak on each image's first object. The first method has no attention."""
    info = results.info
    directory = results.directory / "heatmaps"
    write_scenes(directory / "scenes", train_images=0, test_images=examples)
    labels = json.loads((directory / "scenes/annotations/instances_test.json").read_text())
    split = next(iter(info.splits))
    maps = []
    boxes = []
    arrays = {}
    for example in range(examples):
        image = Image.open(directory / f"scenes/test/test_{example:06d}.jpg")
        x, y, w, h = next(
            annotation["bbox"]
            for annotation in labels["annotations"]
            if annotation["image_id"] == example + 1
        )
        image.save(directory / f"query{example}.jpg")
        image.crop((x, y, x + w, y + h)).save(directory / f"support{example}.png")
        rows, columns = np.indices((16, 16)) * 16 + 8
        peak = np.exp(-((columns - x - w / 2) ** 2 + (rows - y - h / 2) ** 2) / (w * h / 3))
        common = {"split": split, "example": example, "class": info.splits[split]["novel"][0]}
        box = common | {"picture": f"query{example}.jpg", "x1": x, "y1": y, "x2": x + w, "y2": y + h}
        boxes.append({"method": None, **box, "score": None})
        for i, method in enumerate(info.methods):
            boxes.append({"method": method, **box, "x1": x + 5 * i, "score": 0.9})
            kinds = [("query", "class_score", 0)]
            kinds += [("query", "attention", 0), ("support", "point_attention", 0)] * (i > 0)
            if method.startswith("ffa"):
                kinds += [("query", "features", 0), ("query", "assigned", 0)]
                kinds += [("support", "feature_query", index) for index in range(3)]
            for side, kind, index in kinds:
                key = f"map{len(arrays)}"
                arrays[key] = np.roll(peak, 4 * index, axis=1) * (i + 1) / len(info.methods)
                maps.append(
                    common
                    | {"method": method, "shots": info.shots[-1], "seed": 0, "side": side, "kind": kind}
                    | {"index": index, "picture": f"{side}{example}.{'jpg' if side == 'query' else 'png'}"}
                    | {"array": key, "point_x": x + w / 2, "point_y": y + h / 2}
                )
    np.savez(directory / "maps.npz", **arrays)
    results.write_table("heatmaps/maps", pd.DataFrame(maps))
    results.write_table("heatmaps/boxes", pd.DataFrame(boxes))


def add_overlap(results, by_base_seed=(0.30, 0.32, 0.34)):
    runs = results.read_table("scores").query("method == 'ffa'")[
        ["method", "split", "shots", "seed", "base_seed"]
    ]
    rows = runs.drop_duplicates().merge(pd.DataFrame({"class": ["bird", "cat"]}), how="cross")
    rows["overlap"] = rows.pop("base_seed").map(by_base_seed.__getitem__)
    results.write_table("query_overlap", rows.assign(chance=0.25))


METHOD_LABELS = (
    *("meta_rcnn", "drd", "ffa", "cam", "tfa", "frw", "dana", "xqsa", "scalemix", "proto_rcnn", "ffa_again"),
    *("bcas", "bcas_nlf", "vfa_sampling", "ffa_mean_shots", "ffa_no_transfer", "xqsa_alignment"),
    *("xqsa_fusion", "xqsa_small_shots", "xqsa_large_shots"),
)


def make_large_results(directory, count, shots=(1, 10), **info):
    """Write `count` methods with noisy scores, 5 seeds over 3 base trainings, and some runs missing."""
    defaults = {"pretraining": {"proto_rcnn": "dinov2 and resnet18"}, "repeats": {"ffa_again": "ffa"}}
    results = make_results(directory, METHOD_LABELS[:count], shots, (0, 1, 2, 3, 4), **defaults | info)
    scores = results.read_table("scores")
    rng = np.random.default_rng(0)
    method_index = scores["method"].map(METHOD_LABELS.index)
    offset = method_index.replace(METHOD_LABELS.index("ffa_again"), METHOD_LABELS.index("ffa")) % 10 * 0.02
    scores["value"] += offset - method_index * np.where(scores["metric"] == "ap", 0.025, 0.05)
    scores["value"] += rng.normal(0, 0.02, len(scores))
    is_missing = (scores["method"] == "cam") & (scores["shots"] == shots[0])
    is_missing |= scores["method"].isin(["dana", "tfa"]) & (scores["seed"] > 2)
    results.write_table("scores", scores.assign(base_seed=scores["seed"] % 3)[~is_missing])
    for add_table in (write_paired_differences, add_cost, add_details, add_overlap, add_heatmaps):
        add_table(results)
    return results
