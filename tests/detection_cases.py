"""Random truth and detections, and small results directories, for tests of scoring."""

import json
from dataclasses import replace

import numpy as np

from fsodbench.analysis.metrics.protocol import Protocol
from fsodbench.analysis.metrics.scores import score_run
from fsodbench.analysis.storage.results import Results, Run, StudyInfo
from fsodbench.data.export.writers import build_coco_document
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

PROTOCOL = Protocol(
    test_images="digest",
    test_count=60,
    shot_source="drawn",
    rule="voc07",
    max_detections=100,
    size_rule="box",
    size_names=("small", "medium", "large"),
    size_edges_px=(32.0, 96.0),
    other_objects="ignore",
    scoring="whole-set",
    recipe="demo",
    pretraining="none",
    dev=False,
)
GROUPS = {"base": ("cat", "NA"), "novel": ("=SUM(A1)", "1")}
CLASSES = (*GROUPS["base"], *GROUPS["novel"])
OVERALL = "group == 'novel' and size == 'all' and metric == 'ap50'"  # A `DataFrame.query` expression.


def make_image_set(objects, classes=("cat",), images=1):
    infos = tuple(ImageInfo(i + 1, f"{i + 1:03}.jpg", 640, 640) for i in range(images))
    return ImageSet(tuple(classes), infos, objects, {name: i + 1 for i, name in enumerate(classes)})


def sample_boxes(rng, count, grid=1, extent_px=300):
    corner = rng.integers(0, extent_px // grid, (count, 2)) * grid
    side = np.exp(rng.uniform(np.log(12), np.log(180), (count, 1))) * rng.uniform(0.8, 1.25, (count, 2))
    return np.hstack([corner, corner + np.ceil(side / grid) * grid]).astype(float)


def sample_truth(rng, images=60, objects=480, classes=CLASSES, crowd=0.0, difficult=0.0, **boxes):
    rows = Objects.of(
        rng.integers(images, size=objects),
        rng.integers(len(classes), size=objects),
        sample_boxes(rng, objects, **boxes),
        difficult=rng.random(objects) < difficult,
        crowd=rng.random(objects) < crowd,
    )
    return make_image_set(rows, classes, images)


def sample_detections(rng, truth, recall=0.7, copies=2, false_positives=200, score_steps=None, **boxes):
    """Jittered copies of a `recall` fraction of the objects, 10% with a random label, and false positives."""
    grid = boxes.get("grid", 1)
    detected = truth.objects[np.repeat(np.flatnonzero(rng.random(len(truth.objects)) < recall), copies)]
    side = np.tile(detected.boxes[:, 2:] - detected.boxes[:, :2], 2)
    jittered = detected.boxes + np.round(rng.uniform(-0.2, 0.2, side.shape) * side / grid) * grid
    random_labels = rng.integers(len(truth.classes), size=len(detected) + false_positives)
    label = np.where(rng.random(len(detected)) < 0.1, random_labels[: len(detected)], detected.label)
    score = np.append(rng.beta(2, 2, len(detected)), rng.beta(1, 3, false_positives))
    detections = Detections.of(
        np.append(detected.image, rng.integers(len(truth.images), size=false_positives)),
        np.append(label, random_labels[len(detected) :]),
        np.vstack([jittered, sample_boxes(rng, false_positives, **boxes)]),
        np.round(score * score_steps) / score_steps if score_steps else score,
    )
    return detections[rng.permutation(len(detections))]


def make_perfect_detections(truth):
    return Detections.of(
        truth.objects.image, truth.objects.label, truth.objects.boxes, np.ones(len(truth.objects))
    )


def make_results(directory, recalls, seeds=(0, 1, 2), shots=(5,), base_seeds=1, **protocol):
    """A results directory with one method for each entry of `recalls`."""
    truth = sample_truth(np.random.default_rng(0))
    results = Results(directory)
    info = StudyInfo(
        name=directory.name,
        dataset="boxes",
        splits={"1": GROUPS},
        shots=shots,
        seeds=tuple(seeds),
        methods=tuple(recalls),
        protocol=replace(PROTOCOL, **protocol),
    )
    results.write_info(info)
    results.write_truth("1", truth)
    scored = []
    for method_index, (method, recall) in enumerate(recalls.items()):
        for shots_index, shot_count in enumerate(shots):
            for seed in seeds:
                run = Run(method, "1", shot_count, seed, seed % base_seeds)
                detections = sample_detections(
                    np.random.default_rng([method_index, shots_index, seed]), truth, recall
                )
                results.write_detections(run, detections)
                scored.append((run, score_run(truth, detections, info.protocol, GROUPS)))
    results.add_runs(scored)
    return results


def write_coco_file(path, truth, rows):
    path.write_text(json.dumps(build_coco_document(truth, rows, {})))
    return path
