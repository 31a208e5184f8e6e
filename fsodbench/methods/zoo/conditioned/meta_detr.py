"""Meta-DETR: Deformable DETR whose encoder matches cells with several classes at once (Zhang et al., 2022).

"Meta-DETR: Image-Level Few-Shot Detection with Inter-Class Correlation Exploitation", TPAMI 2022. A pass
assigns a few classes to slots, which task encodings mark, and the head predicts slots instead of classes.
"""

from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

import fsodbench.methods.detr.backbone  # noqa: F401  (registers the paper's backbone)
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.boxes import (
    concatenate_boxes,
    flatten_classes,
    restore_original_pixels,
)
from fsodbench.methods.contract import (
    Batch,
    BoxBatch,
    FewShotDetector,
    Images,
    Make,
    Memory,
    Support,
    Targets,
)
from fsodbench.methods.detr.attention import Grid, encode_positions
from fsodbench.methods.detr.losses import SetTargets, compute_set_losses, convert_to_corners
from fsodbench.methods.detr.transformer import NO_DROPOUT, DeformableTransformer, SeededDropout
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.random import draw_uniform
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.ops.structures import map_tensors, repeat_images
from fsodbench.methods.rcnn.sampling import draw_pairs
from fsodbench.methods.registry import Method, register, register_method
from fsodbench.methods.zoo.cam import CAM

_PROTOTYPE_LOGIT_SCALE = 10.0
_PROTOTYPE_LOSS_WEIGHT = 5.0


def draw_slot_ways(targets: Targets, labels: Tensor, pass_count: int, slot_count: int) -> Tensor:
    """[B, passes, slots] indices into `labels`, distinct within a pass and in random order.

    Every second pass, from the first, includes the class of one of the image's objects.
    """
    uniform = draw_uniform(targets.seeds, "slots", 2 * pass_count * len(labels))
    priorities, order = uniform.view(len(uniform), 2, pass_count, -1).unbind(dim=1)
    is_positive = draw_pairs(targets, labels, "class_specific") == torch.arange(
        len(labels), device=labels.device
    )
    is_even = torch.arange(pass_count, device=labels.device)[:, None] % 2 == 0
    ways = (priorities + (is_positive[:, None] & is_even)).topk(min(slot_count, len(labels))).indices
    return ways.gather(2, order[..., : ways.shape[2]].argsort(dim=2))


@register("detector", "meta_detr")
class MetaDETR(FewShotDetector):
    """Training runs `passes` sets of classes on each image. On a pyramid, it reads the middle level."""

    slots = ("backbone", "transformer", "detector")
    inference_settings = ("score_threshold",)

    def __init__(
        self,
        backbone: Backbone,
        transformer: DeformableTransformer,
        classes: int,
        *,
        passes: PositiveInt = 5,
        score_threshold: float = 0.0,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.transformer = transformer
        self.passes = passes
        self.score_threshold = score_threshold
        self.level = len(backbone.strides) // 2
        self.stride = backbone.strides[self.level]
        self.cam = CAM(transformer.width, 1, classes)
        self.class_rows = nn.Parameter(self._create_class_rows(classes))  # Classify prototypes, in training.

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        backbone = make("backbone")
        detector: Self = make("detector", backbone, make("transformer", backbone.channels), classes)
        return detector

    def _create_class_rows(self, count: int) -> Tensor:
        return F.normalize(torch.randn(count, self.transformer.width), dim=1)

    def add_classes(self, support: Support) -> None:
        novel_rows = self._create_class_rows(len(support.labels) - len(self.class_rows))
        self.class_rows = nn.Parameter(torch.cat([self.class_rows.detach(), novel_rows.to(self.class_rows)]))

    def _embed_cells(self, maps: Tensor, extents: Tensor, dropout: SeededDropout) -> tuple[Tensor, Grid]:
        grid = Grid.from_maps(maps, extents, self.stride)
        return self.transformer.embed_cells(maps, grid, dropout), grid

    def encode(self, support: Support) -> Memory:
        maps = self.backbone.compute_support_levels(support)[self.level]
        cells, grid = self._embed_cells(maps, support.crops.extents, NO_DROPOUT)
        objects = roi_align(
            [cells.mT.unflatten(2, grid.size)], [self.stride], support.boxes.reshape(-1, 1, 4), None, 1
        )
        return Memory(
            support.labels, state={"prototypes": objects.view(*support.boxes.shape[:2], -1).mean(dim=1)}
        )

    def correlate_cells(self, cells: Tensor, prototypes: Tensor) -> Tensor:
        """CAM's output for cells [P, T, C] and prototypes [P or 1, S, C], plus the matched task encodings."""
        weights = self.cam.match_tokens(cells, self.cam.match(prototypes))  # [P, T, S]
        codes = encode_positions(torch.arange(weights.shape[2], device=cells.device), cells.shape[2])
        return self.cam.filter_tokens(cells, weights @ prototypes.sigmoid()) + weights @ codes

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        memory, rate = self.encode(batch.support), self.transformer.dropout
        maps = self.backbone(batch.images)[self.level]
        cells, grid = self._embed_cells(maps, batch.images.extents, SeededDropout(rate, batch.targets.seeds))
        ways = draw_slot_ways(
            batch.targets, memory.labels, self.passes, self.transformer.class_slots
        ).flatten(0, 1)
        classes = map_tensors(memory[ways.flatten()], lambda x: x.unflatten(0, ways.shape))
        cells, extents, targets = repeat_images((cells, grid.extents, batch.targets), self.passes)
        seeds = targets.seeds + 1 + torch.arange(len(ways), device=ways.device) % self.passes
        logits, boxes = self.transformer(
            self.correlate_cells(cells, classes.state["prototypes"]),
            replace(grid, extents=extents),
            SeededDropout(rate, seeds),
        )
        has_slot, slots = (targets.labels[..., None] == classes.labels[:, None]).max(dim=2)
        scales = self.stride * extents.repeat(1, 1, 2)
        set_targets = SetTargets(
            targets.boxes / scales, torch.where(has_slot, slots, -1), targets.ignored / scales
        )
        similarities = F.linear(F.normalize(memory.state["prototypes"].sigmoid(), dim=1), self.class_rows)
        prototype_loss = F.cross_entropy(_PROTOTYPE_LOGIT_SCALE * similarities.float(), memory.labels)
        losses = compute_set_losses(logits[..., : ways.shape[1]], boxes, set_targets)
        return losses | {"prototype": _PROTOTYPE_LOSS_WEIGHT * prototype_loss}

    def detect(self, images: Images, memory: Memory) -> BoxBatch:
        cells, grid = self._embed_cells(self.backbone(images)[self.level], images.extents, NO_DROPOUT)
        class_count = len(memory.labels)
        slot_count = min(self.transformer.class_slots, class_count)
        passes = []
        for start in range(0, class_count, slot_count):
            # Earlier classes fill the last pass, and only their first pass detects them.
            first = min(start, class_count - slot_count)
            classes, new_slots = memory[first : first + slot_count], slice(start - first, slot_count)
            conditioned = self.correlate_cells(cells, classes.state["prototypes"][None])
            logits, boxes = (x[-1] for x in self.transformer(conditioned, grid, NO_DROPOUT))
            boxes = restore_original_pixels(
                convert_to_corners(boxes) * images.extents.repeat(1, 2)[:, None], images
            )
            scores = logits[..., new_slots].sigmoid()
            passes.append(
                flatten_classes(boxes[:, :, None], scores, classes.labels[new_slots], self.score_threshold)
            )
        candidates = concatenate_boxes(passes)
        scores, rows = candidates.scores.topk(min(self.max_detections, candidates.scores.shape[1]), dim=1)
        return BoxBatch(gather_rows(candidates.boxes, rows), scores, candidates.labels.gather(1, rows))


def _schedule_epochs(shots: int, epochs: int, drops: tuple[int, int], lr: float) -> dict[str, Any]:
    """Fine-tuning on VOC. An epoch is one image for each shot of its 20 classes, in batches of 16."""
    steps = -(-20 * shots // 16)
    return {
        "steps": epochs * steps,
        "lr": lr,
        "warmup_steps": 50 * steps,
        "drops": [x * steps for x in drops],
    }


_TRAINING = {
    "ways": 25,
    "optimiser": "adamw",
    "clip_norm": 0.1,
    "lr_scales": {"backbone": 0.1, "transformer.reference": 0.1},
    "augment": {"short_sides_px": list(range(480, 801, 32))},
}
_PAPER = {
    "backbone": {"kind": "resnet_c5"},
    "transformer": {"kind": "deformable"},
    "query": {"short_side_px": 800, "long_side_px": 1333},
    "support": {"mode": "same_size", "side_px": 320},
    "base": _TRAINING | {"steps": 25_000, "batch": 32, "lr": 0.0002, "drops": [22_500]},
    "finetune": {
        **_TRAINING,
        **_schedule_epochs(10, 500, (250, 450), 0.00005),
        "batch": 16,
        "parts": {"transformer": {"freeze_sampling": True}},
        "by_shots": {
            "1": _schedule_epochs(1, 700, (350, 600), 0.00015),
            "2": _schedule_epochs(2, 600, (300, 550), 0.0001),
            "3": _schedule_epochs(3, 600, (300, 550), 0.0001),
            "5": _schedule_epochs(5, 500, (250, 450), 0.00005),
        },
    },
}
_TINY = {
    "detector": {"passes": 2},
    "transformer": {
        "kind": "deformable",
        "width": 32,
        "hidden": 32,
        "heads": 2,
        "points": 2,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "queries": 8,
        "class_slots": 2,
        "dropout": 0.0,
    },
}

register_method(Method("meta_detr", detector="meta_detr", recipes={"paper": _PAPER, "tiny": _TINY}))
