"""FSCE: fine-tuning with a contrastive loss between proposals (Sun et al., 2021)."""

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.config.recipes import Table, merge_tables
from fsodbench.methods.ops.backend import disable_autocast
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.rcnn.head import COSINE_HEAD, MASKED_LOGIT
from fsodbench.methods.rcnn.paper_settings import RESNET_STAGES, TFA_FPN
from fsodbench.methods.rcnn.region_loss import RegionLoss, SampledRegions
from fsodbench.methods.registry import Method, register, register_method


def compute_contrastive_terms(embeddings: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Each region's loss [..., R], from unit vectors [..., R, D]. A label of -1 marks padding.

    As in the released code, the divisor counts the region itself.
    """
    rows = torch.arange(labels.shape[-1], device=labels.device)
    is_other = (rows[:, None] != rows) & (labels[..., None, :] >= 0)
    is_positive = is_other & (labels[..., None] == labels[..., None, :])
    logits = (embeddings @ embeddings.mT / temperature).masked_fill(~is_other, MASKED_LOGIT)
    return -(logits.log_softmax(dim=-1) * is_positive).sum(dim=-1) / (is_positive.sum(dim=-1) + 1)


@register("region_loss", "fsce")
class ProposalContrast(RegionLoss):
    """The mean contrastive loss of the regions whose IoU with their object is at least `min_iou`.

    Regions are contrasted in consecutive groups of `group_size`, as on the released code's GPUs. `weight` is
    halved at each step in `milestones`.
    """

    def __init__(
        self,
        width: int,
        classes: int,
        *,
        weight: NonNegativeFloat = 0.5,
        milestones: tuple[NonNegativeInt, ...] = (),
        min_iou: PositiveFloat = 0.7,
        temperature: PositiveFloat = 0.2,
        embedding_width: PositiveInt = 128,
        group_size: PositiveInt = 512,
    ) -> None:
        super().__init__(width, classes)
        self.weight = weight
        self.milestones = milestones
        self.min_iou = min_iou
        self.temperature = temperature
        self.group_size = group_size
        self.projection = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, embedding_width))

    def forward(self, regions: SampledRegions) -> dict[str, Tensor]:
        if not self.weight:
            return {}
        embeddings = F.normalize(self.projection(regions.vectors).float(), dim=1)
        labels = torch.where(regions.valid, regions.labels, -1)
        groups = zip(embeddings.split(self.group_size), labels.split(self.group_size), strict=True)
        with disable_autocast(labels.device):
            terms = torch.cat([compute_contrastive_terms(*group, self.temperature) for group in groups])
        is_counted = regions.valid & (regions.ious >= self.min_iou)
        halving_count = (get_constant(self.milestones, labels.device) <= regions.step).sum()
        mean = (terms * is_counted).sum() / compute_loss_normaliser(is_counted.sum())
        return {"contrastive": self.weight * 0.5**halving_count * mean}


def _configure_finetuning(
    steps: int, drops: list[int], positive_iou: float, **loss_settings: object
) -> Table:
    parts = {"detector": {"positive_iou": positive_iou}, "region_loss": loss_settings}
    return {"steps": steps, "drops": drops, "parts": parts}


# At one and two shots the released code has no contrastive loss, and trains only FC2 and the heads.
_WITHOUT_CONTRAST = {"drop_factor": 0.1, "warmup_steps": 20, "frozen": ["backbone", "rpn", "regions.fc1"]}
_PAPER_FINETUNING = merge_tables(
    _configure_finetuning(15_000, [8000, 13_000], 0.5, min_iou=0.8, milestones=[6000, 10_000]),
    {
        "drop_factor": 0.5,
        "warmup_steps": 200,
        "frozen": RESNET_STAGES,
        "parts": {"rpn": {"training_proposal_factor": 2}, "detector": {"samples": 256}},
        "by_shots": {
            "1": {**_configure_finetuning(6000, [3500], 0.4, weight=0.0), **_WITHOUT_CONTRAST},
            "2": {**_configure_finetuning(7000, [5000], 0.4, weight=0.0), **_WITHOUT_CONTRAST},
            "3": _configure_finetuning(
                8000, [4000, 6000], 0.4, weight=0.2, min_iou=0.6, milestones=[3000, 6000]
            ),
            "5": _configure_finetuning(9000, [5000, 7000], 0.5, min_iou=0.7, milestones=[4000, 7000]),
        },
    },
)

register_method(
    Method(
        "fsce",
        detector="rcnn",
        settings={"finetune": {"parts": {"head": COSINE_HEAD, "region_loss": {"kind": "fsce"}}}},
        recipes={"paper": merge_tables(TFA_FPN, {"finetune": _PAPER_FINETUNING})},
    )
)
