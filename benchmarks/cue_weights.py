"""Fits the weights of MaskProto's cues, and scores variants: `python benchmarks/cue_weights.py`.

It uses only training images of four datasets, found through FSODBENCH_SHARED. Objects of a shot's image that
are not shots lose their labels. Each dataset is scored on held-out images, with weights fitted on the other
three. The printed weights, which `methods/foundation/cues.py` holds, are fitted on all four.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import torch
from common import SHARED
from torch import Tensor
from torch.nn import functional as F

import fsodbench
from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.stages import initialise_weights, specify_trainings, train_stage
from fsodbench.cli.output import print_table
from fsodbench.data.sampling.shots import sample_shots
from fsodbench.data.sampling.training_sets import build_base_set, build_shot_set
from fsodbench.data.transforms.augment import View
from fsodbench.methods.boxes import compute_pairwise_iou
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.foundation import cues
from fsodbench.methods.foundation.candidates import Candidates
from fsodbench.methods.zoo.mask_proto import MaskProto
from fsodbench.types import Detections, ImageSet

VOC_CLASSES = ("bicycle", "bird", "boat", "bottle", "cat", "chair", "dog", "person", "pottedplant", "sheep")
NWPU_CLASSES = ("airplane", "ship", "storage tank", "baseball diamond", "tennis court", "vehicle")
# By directory: the classes, the shot counts, the number of held-out images, and the query's long side.
DATASETS = {
    "voc2007_subset": (VOC_CLASSES, (1, 3), 36, 640),
    "nwpu_vhr10": (NWPU_CLASSES, (1, 5), 45, 864),
    "bccd": (("Platelets", "RBC", "WBC"), (1, 5), 16, 640),
    "road_vehicles": (("bus", "motorbike", "three wheelers -CNG-", "car", "rickshaw"), (1, 5), 30, 640),
}
PENALTY = 0.01
RUNTIME = Runtime("cpu", "fp32")


@dataclass(frozen=True)
class Case:
    """A model fitted to one dataset's shots, and its candidates in the held-out images."""

    dataset: str
    shots: int
    model: MaskProto
    truth: ImageSet
    candidates: list[Candidates]
    cues: list[Tensor]  # Each [R, N, cues].
    qualities: list[Tensor]  # Each [R, N].


@torch.no_grad()
def prepare_case(dataset: str, shots: int, detector: dict) -> Case:
    classes, _, image_count, side_px = DATASETS[dataset]
    pool = fsodbench.open_dataset(SHARED / "data" / dataset).train.with_classes(classes)
    shot_images = pool.objects.image[sample_shots(pool, classes, 5, 0)]
    order = np.random.default_rng(0).permutation(np.unique(pool.objects.image))
    truth = pool.with_images(order[~np.isin(order, shot_images)][:image_count])
    query = {"short_side_px": side_px, "long_side_px": side_px}
    settings = resolve_settings("mask_proto", "foundation", variant={"query": query, "detector": detector})
    data = build_shot_set(pool, sample_shots(pool, classes, shots, 0), "background")
    (spec,) = specify_trainings(settings, build_base_set(data.images, [], "background"), 0, data, 0)
    model = train_stage(spec, initialise_weights(spec, RUNTIME), RUNTIME)[0].model
    loader = Loader.for_model(model, RUNTIME)
    case = Case(dataset, shots, model, truth, [], [], [])
    for index, image in enumerate(truth.images):
        (outputs,) = model.backbone(loader.load_images([View.from_image(image, settings.query)]))
        candidates, _, image_cues = model.describe_candidates(outputs)
        objects = truth.objects[truth.get_object_rows(index)]
        boxes = torch.tensor(objects.boxes / ([image.width, image.height] * 2)).float()
        members = F.one_hot(torch.tensor(objects.label), len(classes))
        ious = compute_pairwise_iou(candidates.masks.boxes, boxes)[..., None] * members
        case.candidates.append(candidates)
        case.cues.append(image_cues)
        case.qualities.append(cues.compute_quality(ious.amax(dim=1)))
    return case


def fit_weights(cases: list[Case]) -> tuple[Tensor, Tensor, float]:
    """Each cue's weight and standard deviation, and the bias. Cases have equal weight and separate biases."""
    inputs, targets, weights = [], [], []
    for index, case in enumerate(cases):
        is_valid = torch.cat([x.is_valid for x in case.candidates])
        targets.append(torch.cat(case.qualities)[is_valid].flatten())
        biases = F.one_hot(torch.full((len(targets[-1]),), index), len(cases))
        inputs.append(torch.cat([torch.cat(case.cues)[is_valid].flatten(0, 1), biases], dim=1))
        weights.append((1 / targets[-1].sum() / len(cases)).expand_as(targets[-1]))
    count = len(cues.CUES)
    deviations = torch.cat(inputs)[:, :count].std(dim=0)
    scales = F.pad(deviations, (0, len(cases)), value=1.0)
    penalties = torch.tensor([PENALTY] * count + [1e-6] * len(cases))
    fitted = cues.fit_logistic(
        torch.cat(inputs) / scales, torch.cat(targets), torch.cat(weights), torch.zeros(()), penalties
    )
    return fitted[:count] / deviations, deviations, float(fitted[count:].mean())


def score_case(case: Case, weights: Tensor) -> str:
    parts = []
    for index, image in enumerate(case.truth.images):
        scores = (case.cues[index] @ weights + cues.BIAS).sigmoid()
        (found,) = case.model.select_detections(case.candidates[index], scores, torch.arange(scores.shape[1]))
        boxes = found.boxes.numpy() * ([image.width, image.height] * 2)
        parts.append(Detections.of([index] * len(boxes), found.labels, boxes, found.scores))
    result = fsodbench.score(case.truth, Detections.concatenate(parts), rule="coco")
    return f"{100 * result['ap']:.1f} / {100 * result['ap50']:.1f}"


def score_variants(cases: list[Case]) -> list[list[str]]:
    names = list(cues.CUES)
    committed = cues.create_weights()
    held_out = {name: fit_weights([x for x in cases if x.dataset != name])[0] for name in DATASETS}
    prototype = 10 * F.one_hot(torch.tensor(names.index("box_similarity")), len(names)).float()
    variants = {
        "all cues, adapted to the shots": lambda x: held_out[x.dataset] + x.model.cue_weights - committed,
        "not adapted": lambda x: held_out[x.dataset],
        "prototype similarity alone": lambda x: prototype,
    }
    return [[name, *(score_case(x, get_weights(x)) for x in cases)] for name, get_weights in variants.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boxes", type=int, default=24, help="0 uses no box of the source detector")
    parser.add_argument("--background-fraction", type=float, default=0.5)
    detector = vars(parser.parse_args())
    cases = [prepare_case(name, shots, detector) for name, row in DATASETS.items() for shots in row[1]]
    weights, deviations, bias = fit_weights(cases)
    for name, weight, deviation in zip(cues.CUES, weights, deviations, strict=True):
        print(f'    "{name}": ({weight:.2f}, {deviation:.2f}),')
    print(f"BIAS = {bias:.1f}")
    print_table(["AP / AP50", *(f"{x.dataset[:5]} {x.shots}" for x in cases)], score_variants(cases))


if __name__ == "__main__":
    main()
