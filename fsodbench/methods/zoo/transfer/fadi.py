"""FADI: novel classes are associated with base classes, then discriminated from them (Cao et al., 2021)."""

import copy
import math
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.config.recipes import merge_tables
from fsodbench.methods.contract import Pyramid, StageSpec, Support
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.rcnn.head import COSINE_HEAD, MASKED_LOGIT
from fsodbench.methods.rcnn.paper_settings import RESNET_STAGES, TFA_FPN, tabulate_schedules
from fsodbench.methods.rcnn.region_targets import RegionTargets
from fsodbench.methods.rcnn.regions import MLPStage
from fsodbench.methods.rcnn.transfer import TransferRCNN
from fsodbench.methods.registry import Method, register, register_method

_BACKGROUND_MARGIN_WEIGHT = 0.001


def compute_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Each region's -sum over j != y of log clamp(s_y - s_j, 1e-7, 1), for the softmax s and its label y."""
    scores = logits.softmax(dim=-1)
    is_true = labels[..., None] == torch.arange(scores.shape[-1], device=scores.device)
    differences = (scores * is_true).sum(dim=-1, keepdim=True) - scores
    return -(differences.clamp(1e-7, 1).log() * ~is_true).sum(dim=-1)


def match_class_means(novel: Tensor, base: Tensor) -> list[int]:
    """The base row of each novel row, for the highest total cosine. Base rows repeat only if too few."""
    cosines = F.normalize(novel.float(), dim=1) @ F.normalize(base.float(), dim=1).T
    repeated = cosines.repeat(1, math.ceil(len(novel) / len(base))).cpu().numpy()
    return [int(column) % len(base) for column in linear_sum_assignment(repeated, maximize=True)[1]]


@register("detector", "fadi")
class FADI(TransferRCNN):
    """`associated` is a copy of the region stage's last layer, and feeds the novel and background logits.

    In the `phase` "association" it feeds all logits, and novel objects take their base class's label. Those
    come from the table in `pairs` that names all the novel classes and only base classes of this model, or
    else from the shots' mean vectors.
    """

    base_stage_kind = "rcnn"
    inference_settings = TransferRCNN.inference_settings
    regions: MLPStage
    associations: Tensor  # [classes + 1]: each label's replacement during association.
    shot_count: Tensor

    def __init__(
        self,
        *parts: Any,
        phase: Literal["association", "discrimination"] = "discrimination",
        pairs: tuple[dict[str, str], ...] = (),
        box_weight: NonNegativeFloat = 2.0,
        max_margin_loss: PositiveFloat = 1.0,
        **settings: Any,
    ) -> None:
        super().__init__(*parts, **settings)
        if not isinstance(self.regions, MLPStage):
            raise StudyError('FADI needs regions.kind = "mlp" or "fully_connected".')
        self.phase = phase
        self.pairs = pairs
        self.box_weight = box_weight
        self.max_margin_loss = max_margin_loss
        self.associated = copy.deepcopy(self.regions.output_layer)
        self.regressor = None
        if not self.head.shared_boxes:
            self.regressor = nn.Linear(self.regions.width, 4)
            nn.init.normal_(self.regressor.weight, std=0.001)
            nn.init.zeros_(self.regressor.bias)
        self.register_buffer("associations", torch.arange(self.head.classes + 1))
        self.register_buffer("shot_count", torch.tensor(1))

    @torch.no_grad()
    def add_classes(self, support: Support) -> None:
        base_count, class_count = self.head.classes, len(support.labels)
        self.associations = torch.arange(class_count + 1, device=self.associations.device)
        if 0 < base_count < class_count:
            self.associations[base_count:-1] = torch.tensor(self._associate_classes(support, base_count))
        self.associated.load_state_dict(self.regions.output_layer.state_dict())
        self.shot_count.fill_(support.boxes.shape[1])
        super().add_classes(support)

    def _associate_classes(self, support: Support, base_count: int) -> list[int]:
        base_names, novel_names = support.class_names[:base_count], support.class_names[base_count:]
        for table in self.pairs:
            if table.keys() == set(novel_names) and set(table.values()) <= set(base_names):
                return [base_names.index(table[name]) for name in novel_names]
        means = []
        for way in range(len(support.labels)):
            shots = support.take([way])
            vectors = self.regions(self.backbone.compute_support_levels(shots), shots.boxes.reshape(-1, 1, 4))
            means.append(vectors.mean(dim=(0, 1)))
        return match_class_means(torch.stack(means[base_count:]), torch.stack(means[:base_count]))

    def finish_stage(self, stage: StageSpec) -> None:
        if self.phase == "association":  # Discrimination starts from a new background row.
            nn.init.normal_(self.head.classifier.weight.detach()[-1], std=self.head.classifier_std)

    def embed_regions(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        vectors: Tensor = self.regions(levels, boxes, extra_layer=self.associated)
        return vectors

    def run_head(self, vectors: Tensor, seeds: Tensor | None = None) -> tuple[Tensor, Tensor]:
        base, associated = vectors[..., : self.regions.width], vectors[..., self.regions.width :]
        logits = self.head.compute_logits(torch.cat([base[..., : -associated.shape[-1]], associated], dim=-1))
        if self.phase == "discrimination":
            logits = torch.where(self.get_base_mask(), self.head.compute_logits(base), logits)
        if self.regressor is None:
            return logits, self.head.compute_deltas(base)
        return logits, self.regressor(base)[..., None, :].float()

    def compute_region_losses(
        self, vectors: Tensor, logits: Tensor, deltas: Tensor, regions: RegionTargets
    ) -> dict[str, Tensor]:
        if self.phase == "discrimination":
            losses = super().compute_region_losses(vectors, logits, deltas, regions)
            return (
                losses
                | {"box": self.box_weight * losses["box"]}
                | self.compute_margin_losses(logits, regions)
            )
        labels = torch.arange(len(self.associations), device=logits.device)
        is_replaced = self.associations != labels
        is_associated = ((self.associations[:, None] == labels) & is_replaced[:, None]).any(dim=0)
        # The shots of a base class whose label a novel class takes are left out.
        samples = replace(regions.samples, is_valid=regions.samples.is_valid & ~is_associated[regions.labels])
        regions = replace(regions, labels=self.associations[regions.labels], samples=samples)
        logits = logits.masked_fill(is_replaced, MASKED_LOGIT)
        return {"class": super().compute_region_losses(vectors, logits, deltas, regions)["class"]}

    def compute_margin_losses(self, logits: Tensor, regions: RegionTargets) -> dict[str, Tensor]:
        """The set-specialised margin loss: one capped term each for base, novel and background regions."""
        samples = regions.samples
        margins = compute_margins(logits, regions.labels[:, None]).sum(dim=1) * samples.is_valid
        margins = margins / compute_loss_normaliser(samples.is_valid.sum())
        is_base = regions.labels < self.base_count
        terms = {
            "base_margin": (margins * is_base).sum() / (3 * self.shot_count),
            "novel_margin": (margins * (samples.is_positive & ~is_base)).sum() / self.shot_count,
            "background_margin": _BACKGROUND_MARGIN_WEIGHT * (margins * ~samples.is_positive).sum(),
        }
        return {name: term.clamp(max=self.max_margin_loss) for name, term in terms.items()}


# The released pairs of VOC's three splits: each novel class's most similar base class in WordNet.
_VOC_PAIRS = [
    {"bird": "dog", "bus": "train", "cow": "horse", "motorbike": "bicycle", "sofa": "chair"},
    {"aeroplane": "boat", "bottle": "car", "cow": "sheep", "horse": "dog", "sofa": "chair"},
    {"boat": "aeroplane", "cat": "dog", "motorbike": "bicycle", "sheep": "cow", "sofa": "chair"},
]
_FROZEN_IN_DISCRIMINATION = ["rpn", "regions", "associated"]
_FROZEN_BACKBONE = {"finetune": {"frozen": ["backbone", *_FROZEN_IN_DISCRIMINATION]}}
_PAPER_FINETUNING = tabulate_schedules([3000, 3000, 3000, 6000, 30_000], [2500, 2500, 2500, 5000, 26_000])
# At 10 shots, the FPN trains too and the margin terms have a lower cap.
_PAPER_FINETUNING["by_shots"]["10"] = {
    "warmup_steps": 500,
    "frozen": [*RESNET_STAGES, *_FROZEN_IN_DISCRIMINATION],
    "parts": {"detector": {"max_margin_loss": 0.5}},
}
_PAPER = {
    "association": tabulate_schedules(
        [4000, 8000, 12_000, 16_000, 20_000], [3000, 6400, 9600, 12_800, 16_000]
    ),
    "finetune": _PAPER_FINETUNING | _FROZEN_BACKBONE["finetune"],
}

register_method(
    Method(
        "fadi",
        detector="fadi",
        settings={
            "stages": ["base", "association", "finetune"],
            "detector": {"pairs": _VOC_PAIRS},
            "association": {
                "frozen": ["backbone", "rpn", "regions", "head"],
                "parts": {"detector": {"phase": "association"}},
            },
            "finetune": {"parts": {"head": COSINE_HEAD}},
        },
        recipes={
            "paper": merge_tables(TFA_FPN, _PAPER),
            "laptop": _FROZEN_BACKBONE | {"association": {"steps": 200}},
            "*": _FROZEN_BACKBONE,
        },
    )
)
