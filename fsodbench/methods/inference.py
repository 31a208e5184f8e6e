"""The parts of inference that every detector shares: encoding supports in chunks, and rescoring."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from fsodbench.methods.contract import Boxes, FewShotDetector, Images, Memory, Support

_CROPS_PER_CHUNK = 64


@torch.no_grad()
def encode_support(model: FewShotDetector, support: Support) -> Memory:
    """The memory of a whole support set, encoded a few classes at a time to bound peak memory use."""
    class_count, shot_count = support.boxes.shape[:2]
    memories = []
    for ways in torch.arange(class_count).split(max(1, _CROPS_PER_CHUNK // max(1, shot_count))):
        chunk = support.take(ways.tolist())
        rescorer = model.rescorer.encode(chunk) if model.rescorer else {}
        memories.append(replace(model.encode(chunk), rescorer=rescorer, class_names=support.class_names))
    return Memory.concatenate(memories)


def apply_rescorer(
    model: FewShotDetector, detections: Sequence[Boxes], images: Images, memory: Memory
) -> Sequence[Boxes]:
    """The detections after the model's rescorer, if it has one, by descending score."""
    if model.rescorer is None:
        return detections
    results = []
    for index, boxes in enumerate(detections):
        rescored = model.rescorer(boxes, images.take([index]), memory)
        scores, order = rescored.scores.sort(descending=True, stable=True)
        results.append(Boxes(rescored.boxes[order], scores, rescored.labels[order]))
    return results
