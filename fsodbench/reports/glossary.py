"""The caveats of methods, and the definitions of the variants, recipes and abbreviations in a report."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from fsodbench.reports.formatting import format_list
from fsodbench.reports.study import StudyResults
from fsodbench.reports.sweeps import parse_label


class Caveat(NamedTuple):
    tag: str  # Follows the method's name.
    explanation: str


_RECONSTRUCTION = Caveat("reconstruction", "reconstructed from the paper, whose authors released no code")
_OWN_METHOD = Caveat("ours, more tuning", "designed in fsodbench, and tuned more than the published methods")
_COCO_DETECTOR = "its DETR was trained on COCO, whose classes may include the novel ones"
_CAVEATS = {
    "drd": _RECONSTRUCTION,
    "xqsa": _RECONSTRUCTION,
    "scalemix": _OWN_METHOD,
    "proto_rcnn": _OWN_METHOD,
    "mask_proto": Caveat(f"{_OWN_METHOD.tag}, COCO labels", f"{_OWN_METHOD.explanation}; {_COCO_DETECTOR}"),
    "fsod_vfm": Caveat(
        "smaller models, COCO labels",
        f"run with smaller pre-trained models than in its paper; {_COCO_DETECTOR}",
    ),
}

# By the label in the shipped studies: the registered method, and the definition.
_SHIPPED_VARIANTS = {
    "vfa_sampling": (
        "meta_rcnn",
        "Meta R-CNN that pairs each region with a random class's support, as VFA does",
    ),
    "bcas": ("meta_rcnn", "Meta R-CNN with FPD's balanced class-agnostic sampling"),
    "bcas_nlf": ("meta_rcnn", "Meta R-CNN with FPD's balanced class-agnostic sampling and non-linear fusion"),
    "ffa_mean_shots": ("ffa", "FFA that averages the shots instead of weighting them"),
    "ffa_no_transfer": ("ffa", "FFA whose novel feature queries start at random, not as copies of base ones"),
    "ffa_on_fcos": ("ffa", "FFA on the FCOS detector"),
    "xqsa_alignment": ("xqsa", "XQSA with only its cross-scale alignment"),
    "xqsa_fusion": ("xqsa", "XQSA with alignment and fusion, but no self-attention"),
    "xqsa_small_shots": ("xqsa", "XQSA with only shots under 32 px"),
    "xqsa_large_shots": ("xqsa", "XQSA with only shots over 96 px"),
    "xqsa_on_rcnn": ("xqsa", "XQSA on the R-CNN detector"),
    "xqsa_balanced": ("xqsa", "XQSA with ScaleMix's loss, which weights every object equally"),
    "scalemix_no_context": ("scalemix", "ScaleMix without its context block"),
    "scalemix_no_gate": ("scalemix", "ScaleMix without its channel gate"),
    "scalemix_no_attention": ("scalemix", "ScaleMix without its attention to prototypes"),
    "scalemix_unbalanced": ("scalemix", "ScaleMix without its balanced loss"),
    "proto_unmined": ("proto_rcnn", "Proto R-CNN that does not mine the base images for novel objects"),
}
TERMS = {
    "paper recipe": "each paper's own backbone, image size and training schedule",
    "laptop recipe": "narrow heads and a short schedule for a CPU, by default on a frozen DINOv2-S",
    "foundation recipe": "the laptop recipe on a frozen DINOv2-B, for the published cross-domain protocols",
    "demo recipe": "narrow heads and a few hundred steps, by default on a frozen ResNet-18",
    "tiny recipe": "a random backbone and three training steps, for tests",
    "B-CAS": "balanced class-agnostic sampling: regions meet supports of their own and of other classes",
    "NLF": "non-linear fusion of a region's features with a class's prototype",
    "VFA": "variational feature aggregation, an earlier method",
    "FPD": "fine-grained prototypes distillation, the paper that introduced FFA",
}


def get_caveat(study: StudyResults, label: str) -> Caveat | None:
    """Return the caveat of a method, which its variants inherit. Imported detections have none."""
    if label in study.imported_methods:
        return None
    if label in study.info.variants:
        return _CAVEATS.get(study.info.variants[label].method)
    # Results without `variants` identify a variant only by its label.
    stem, _ = parse_label(study.info.repeats.get(label, label))
    return _CAVEATS.get(_SHIPPED_VARIANTS[stem][0] if stem in _SHIPPED_VARIANTS else stem)


def describe_caveats(study: StudyResults, labels: Iterable[str], *, is_brief: bool = False) -> list[str]:
    """Return one sentence for each caveat of `labels`. A brief one, for a figure, has only the tag."""
    names_by_caveat: dict[Caveat, list[str]] = {}
    for label in labels:
        if caveat := get_caveat(study, label):
            names_by_caveat.setdefault(caveat, []).append(study.styles[label].name)
    return [
        f"{format_list(names)}: {caveat.tag if is_brief else caveat.explanation}."
        for caveat, names in names_by_caveat.items()
    ]


def format_plot_footer(study: StudyResults, labels: Iterable[str], *details: str) -> str:
    """Return the study's footer with `details`, followed by the brief caveats of `labels`."""
    labels = list(labels)
    return " ".join(
        [study.format_footer(*details, methods=labels), *describe_caveats(study, labels, is_brief=True)]
    )


def define_variant(study: StudyResults, label: str) -> str | None:
    """Return how `label` differs from its registered method, or None if that is unknown or it does not."""
    if original := study.info.repeats.get(label):
        name = study.styles[original].name if original in study.styles else original
        return f"{name} trained again on the same shots with other randomness"
    if variant := study.info.variants.get(label):
        settings = [
            f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in variant.settings.items()
        ]
        recorded = f"{variant.method} with {', '.join(settings) or 'its default settings'}"
        method, definition = _SHIPPED_VARIANTS.get(label, ("", ""))
        return f"{definition} ({recorded})" if method == variant.method else recorded
    is_shipped = label in _SHIPPED_VARIANTS and label not in study.imported_methods
    return _SHIPPED_VARIANTS[label][1] if is_shipped else None
