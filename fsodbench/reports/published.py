"""The values published in the two papers, and a study's deviations from their protocols."""

from functools import cache
from pathlib import Path

import pandas as pd

from fsodbench.data.catalog import CLASSES, NOVEL_CLASSES, TEST_IMAGE_COUNTS
from fsodbench.data.names import match_class
from fsodbench.reports.study import StudyResults

CITATIONS = {
    "fpd": "Published values: Wang, Yang, Yue and Ma, Fine-Grained Prototypes Distillation for Few-Shot "
    "Object Detection, arXiv 2401.07629v2.",
    "xqsa": "Published values: Le Jeune and Mokraoui, Cross-Scale Query-Support Alignment Approach for Small "
    "Object Detection in the Few-Shot Regime, ICIP 2023 (from the talk's slides).",
}
_AP_RULES = {"voc": "voc07", "coco": "coco"}
_VOC_TRAIN_COUNT = 5011 + 11540  # Images in 2007 and 2012 trainval.


@cache
def load_published_values() -> pd.DataFrame:
    """Return every cell of the papers' tables as a string, exactly as printed."""
    return pd.read_csv(Path(__file__).with_name("published.csv"), dtype=str, keep_default_na=False)


def match_paper_splits(study: StudyResults, dataset: str) -> dict[str, str]:
    """Map each published split of `dataset` to the study's split with the same novel classes, if any."""
    return {
        paper_split: split
        for paper_split, novel_classes in NOVEL_CLASSES[dataset].items()
        for split, classes in study.info.splits.items()
        if {match_class(name, CLASSES[dataset]) for name in classes.get("novel", ())} == set(novel_classes)
    }


def list_deviations(study: StudyResults, paper: str, dataset: str | None) -> list[str]:
    """Return the reasons why `study` does not reproduce `paper`. `dataset=None` checks only the model."""
    protocol = study.info.protocol
    checks = {
        "it is a demonstration": study.info.demonstration,
        f"its recipe is {protocol.recipe}": protocol.recipe != "paper",
        "its settings are not those of the shipped study": study.info.altered,
    }
    if dataset is not None:
        splits = [study.info.splits[split] for split in match_paper_splits(study, dataset).values()]
        class_counts = [sum(map(len, split.values())) for split in splits]
        test_count = TEST_IMAGE_COUNTS.get(dataset, protocol.test_count)
        checks |= {
            "it is scored on held-out training images": protocol.dev,
            "its novel classes are not the paper's": not splits,
            "it omits classes": any(count != len(CLASSES[dataset]) for count in class_counts),
            "it ignores the other objects in a shot's image": protocol.other_objects != "background",
            f"it has {protocol.test_count:,} test images, not {test_count:,}": protocol.test_count
            != test_count,
        }
        train_count = study.info.train_count
        if dataset == "voc" and train_count not in (None, _VOC_TRAIN_COUNT):
            checks[f"it has {train_count:,} training images, not {_VOC_TRAIN_COUNT:,}"] = True
        if paper == "fpd":
            rule = _AP_RULES.get(dataset, protocol.rule)
            checks[f"its AP rule is {protocol.rule}, not {rule}"] = protocol.rule != rule
        else:
            checks["its size bins do not end at 32 and 96 px"] = protocol.size_edges_px != (32, 96)
        scoring = "whole-set" if paper == "fpd" else "episodic"
        checks[f"its scoring is {protocol.scoring}, not {scoring}"] = protocol.scoring != scoring
    return [reason for reason, is_deviation in checks.items() if is_deviation]
