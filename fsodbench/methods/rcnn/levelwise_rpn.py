"""The region proposal network of Detectron2, on which TFA, DeFRCN and their successors are built."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.contract import BoxBatch
from fsodbench.methods.rcnn.rpn import RPN, AnchorOutputs
from fsodbench.methods.registry import register


@register("rpn", "levelwise")
class LevelwiseRPN(RPN):
    """One objectness logit per anchor. `candidates` anchors of each level are suppressed within that level.

    In training, the two factors multiply `candidates` and `proposals`.
    """

    logits_per_anchor = 1

    def __init__(
        self,
        backbone: Backbone,
        *,
        training_candidate_factor: PositiveInt = 2,
        training_proposal_factor: PositiveInt = 1,
        **settings: Any,
    ) -> None:
        super().__init__(backbone, **settings)
        self.training_candidate_factor = training_candidate_factor
        self.training_proposal_factor = training_proposal_factor

    @torch.no_grad()
    def propose_regions(self, outputs: AnchorOutputs, extents: Tensor, limit: int | None = None) -> BoxBatch:
        if limit is None:
            candidate_count = self.training_candidate_factor * self.candidates
            limit = self.training_proposal_factor * self.proposals
        else:
            candidate_count = self.candidates * limit // self.proposals
        margins = torch.sub(*outputs.logits.unbind(dim=2))
        indices, levels, offset = [], [], 0
        for level, level_margins in enumerate(margins.split(list(outputs.level_counts), dim=1)):
            best = level_margins.topk(min(candidate_count, level_margins.shape[1]), dim=1).indices
            indices.append(offset + best)
            levels.append(torch.full_like(best, level))
            offset += level_margins.shape[1]
        best = torch.cat(indices, dim=1)
        return self.suppress_anchors(
            outputs, best, margins.gather(1, best), extents, limit, groups=torch.cat(levels, dim=1)
        )
