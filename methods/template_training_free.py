"""A complete training-free detector: copy it, rename it, and pass it with `--plugin`."""

from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms, roi_align

from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.contract import Boxes, FewShotDetector, Images, Make, Memory, Support
from fsodbench.methods.registry import Method, register, register_method


@register("detector", "nearest_prototype")
class NearestPrototype(FewShotDetector):
    """Score each sliding window by its mean cosine to a class prototype, minus that of its context."""

    slots = ("backbone", "detector")  # The parts that `assemble` makes.
    stages = ()  # No training, so it needs no `loss`.
    inference_settings = ("window_cells", "nms_iou")

    def __init__(
        self, backbone: Backbone, *, window_cells: tuple[int, ...] = (3, 5, 9, 15), nms_iou: float = 0.3
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.window_cells = window_cells
        self.nms_iou = nms_iou

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        return make("detector", make("backbone"))

    def encode(self, support: Support) -> Memory:
        features = self.backbone.encode(support)
        maps = features.levels[0].float()  # [N, K, C, h, w]
        boxes = features.boxes.view(-1, 1, 4)
        shots = roi_align(maps.flatten(0, 1), list(boxes), 1, 1 / features.strides[0], aligned=True)
        prototypes = F.normalize(shots.view(maps.shape[:3]).mean(dim=1), dim=1)
        return Memory(features.labels, state={"prototypes": prototypes})

    def detect(self, images: Images, memory: Memory) -> list[Boxes]:
        cells = F.normalize(self.backbone(images)[0], dim=1)
        cosines = torch.einsum("bchw,nc->bnhw", cells, memory.state["prototypes"]).float()
        inputs = zip(cosines, images.sizes, images.original_sizes, strict=True)
        return [self._score_windows(x, original[1] / size[1], memory) for x, size, original in inputs]

    def _score_windows(self, cosines: Tensor, scale: float, memory: Memory) -> Boxes:
        inner = torch.stack([F.avg_pool2d(cosines, n, 1, n // 2) for n in self.window_cells])
        outer = torch.stack([F.avg_pool2d(cosines, 2 * n + 1, 1, n) for n in self.window_cells])
        contrast = ((inner - outer) / 2).clamp(min=0)  # [windows, N, H, W]
        scores, indices = contrast.flatten().topk(min(1000, contrast.numel()))
        window, way, row, column = torch.unravel_index(indices, contrast.shape)
        centres = torch.stack([column, row], dim=1) + 0.5
        radii = centres.new_tensor(self.window_cells)[window, None] / 2
        boxes = torch.cat([centres - radii, centres + radii], dim=1) * self.backbone.strides[0] * scale
        kept = batched_nms(boxes, scores, way, self.nms_iou)[: self.max_detections]
        return Boxes(boxes[kept], scores[kept], memory.labels[way[kept]])  # Original pixels, by score.


register_method(Method("nearest_prototype", detector="nearest_prototype"))
