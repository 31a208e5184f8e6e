"""Which evaluators ignore the objects that a truth marks as difficult."""

from dataclasses import replace

import numpy as np

from fsodbench.analysis.metrics.protocol import Rule
from fsodbench.data.formats.dota import VERSION_1_5
from fsodbench.types import ImageSet


def apply_difficult_policy(truth: ImageSet, rule: Rule) -> ImageSet:
    """Clear the `difficult` flags that the official evaluator for `truth.format` and `rule` does not read.

    DOTA v1.5's evaluator counts every object, and pycocotools has no `difficult` key. The flags of VOC XML
    and DOTA v1.0 are part of those datasets' definitions, so they hold under every rule.
    """
    if truth.format == VERSION_1_5 or (truth.format == "coco" and rule == "coco"):
        return replace(
            truth, objects=replace(truth.objects, difficult=np.zeros(len(truth.objects), np.bool_))
        )
    return truth
