"""DeFRCN's prototypical calibration block, and the rescorer that applies it with a second network."""

from dataclasses import replace
from typing import Annotated, Literal

import timm
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.backbones.downloads import fetch_timm_weights
from fsodbench.methods.backbones.trunk import Trunk
from fsodbench.methods.contract import Boxes, Images, Memory, Rescorer, Support
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.registry import register
from fsodbench.methods.seeding import seed_global_rng

Fraction = Annotated[float, Field(ge=0, le=1)]
_MIN_SCORE = 0.05
_STRIDE = 32
_IMAGENET_CLASSES = 1000


def pool_boxes(maps: Tensor, stride: int, boxes: Tensor) -> Tensor:
    """The mean feature [B, R, C] of each box [B, R, 4]."""
    return roi_align([maps], [stride], boxes, None, bins=1).reshape(*boxes.shape[:2], maps.shape[1]).float()


def select_calibrated(scores: Tensor, labels: Tensor, memory: Memory) -> Tensor:
    """Whether each detection is calibrated: those above 0.05, of novel classes if the detector marks them."""
    is_selected = scores > _MIN_SCORE
    if (is_novel := memory.state.get("is_novel")) is not None:
        is_selected &= ((labels[..., None] == memory.labels) & is_novel).any(dim=-1)
    return is_selected


def calibrate_scores(
    scores: Tensor, labels: Tensor, embeddings: Tensor, prototypes: Tensor, memory: Memory, weight: float
) -> Tensor:
    """(1 - weight) s + weight cos(e, p), at least 0, for embeddings [..., D] and prototypes [N, D]."""
    ways = (labels[..., None] == memory.labels).int().argmax(dim=-1)
    cosines = F.cosine_similarity(embeddings.float(), prototypes[ways].float(), dim=-1)
    blended = ((1 - weight) * scores + weight * cosines).clamp(min=0)
    return torch.where(select_calibrated(scores, labels, memory), blended, scores)


class ImageNetResNet(Trunk):
    """A timm ResNet's last stage, and its classification layer."""

    def __init__(self, name: str, weights: str) -> None:
        super().__init__(name, (4,), weights, _STRIDE)
        self.pretraining = name if weights != "random" else "none"
        with seed_global_rng(0):
            self.classifier: nn.Module = nn.Linear(self.channels[-1], _IMAGENET_CLASSES).requires_grad_(False)

    def load_pretrained(self) -> None:
        if self.weights != "random":
            (path,) = fetch_timm_weights([self.name])
            network = timm.create_model(self.name, pretrained=True, pretrained_cfg_overlay={"file": path})
            self.classifier = network.get_submodule("fc").requires_grad_(False)
        super().load_pretrained()

    def compute_logits(self, pixels: Tensor, boxes: Tensor) -> Tensor:
        """[R, 1000], for the boxes [R, 4] of one image [3, height, width]."""
        (maps,) = self.compute_maps(Images.of([pixels.to(boxes.device)]))
        logits: Tensor = self.classifier(pool_boxes(maps, _STRIDE, boxes[None].float())[0])
        return logits.float()


@register("rescorer", "pcb")
class PrototypeCalibration(Rescorer):
    """A box's embedding is the ImageNet logits of its mean feature in the unresized image.

    `model` names a timm ResNet; the default has torchvision's original weights.
    """

    def __init__(
        self,
        *,
        model: str = "resnet101.tv_in1k",
        weights: Literal["pretrained", "random"] = "pretrained",
        weight: Fraction = 0.5,
    ) -> None:
        super().__init__()
        self.network = ImageNetResNet(model, weights)
        self.weight = weight

    def encode(self, support: Support) -> dict[str, Tensor]:
        assert support.source_boxes is not None
        shots = zip(support.crops.load_originals(), support.source_boxes.reshape(-1, 1, 4), strict=True)
        logits = torch.cat([self.network.compute_logits(pixels, box) for pixels, box in shots])
        return {"prototypes": logits.view(*support.boxes.shape[:2], -1).mean(dim=1)}

    def forward(self, detections: Boxes, image: Images, memory: Memory) -> Boxes:
        scores, labels = detections.scores, detections.labels
        if not select_calibrated(scores, labels, memory).any():
            return detections
        embeddings = self.network.compute_logits(image.load_originals()[0], detections.boxes)
        prototypes = memory.rescorer["prototypes"]
        return replace(
            detections, scores=calibrate_scores(scores, labels, embeddings, prototypes, memory, self.weight)
        )
