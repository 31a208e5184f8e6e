"""The papers' region stage."""

from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.backbones import caffe
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.backbones.resnet import ResNetC4
from fsodbench.methods.contract import Pyramid, SupportFeatures
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.rcnn.regions import RegionStage
from fsodbench.methods.registry import register


@register("regions", "layer4")
class ResNetStage(RegionStage):
    """ResNet's fourth stage on `bins` a side, then the spatial mean."""

    def __init__(self, backbone: Backbone, *, bins: PositiveInt = 14) -> None:
        super().__init__()
        if not isinstance(backbone, ResNetC4):
            raise StudyError('regions.kind = "layer4" needs the resnet_c4 backbone; use "mlp" with others.')
        self.width = 2 * backbone.channels
        self.strides = backbone.strides
        self.bins = bins
        self.depth = backbone.depth
        self.weights = backbone.weights
        # The stage starts with 1x1 convolutions of stride 2, which read only the even rows and columns.
        # Both callers pass only those, so the stride here is 1.
        self.layer4 = caffe.create_stage(
            backbone.channels, backbone.channels // 2, caffe.BLOCKS[self.depth][3], 1
        )

    def load_pretrained(self) -> None:
        caffe.load_imagenet_weights(self, self.depth, self.weights)

    def forward(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        def pool_bins(maps: Tensor) -> Tensor:
            return roi_align([maps], self.strides, boxes, None, bins=self.bins, step=2)

        maps, (first, *rest) = levels[0], self.layer4
        assert isinstance(first, caffe.Bottleneck)
        # Pooling and 1x1 convolutions commute, so those run on whichever has fewer cells.
        has_fewer_cells = maps.shape[2:].numel() < ((self.bins + 1) // 2) ** 2 * boxes.shape[1]
        x: Tensor = first.forward_pooled(maps, pool_bins) if has_fewer_cells else first(pool_bins(maps))
        for block in rest:
            x = block(x)
        return x.mean(dim=(2, 3)).view(*boxes.shape[:2], -1)

    def compute_shot_vectors(self, support: SupportFeatures) -> Tensor:
        maps = F.max_pool2d(support.levels[0].flatten(0, 1), 2)[..., ::2, ::2]
        vectors: Tensor = self.layer4(maps).sigmoid().mean(dim=(2, 3))
        return vectors.view(*support.boxes.shape[:2], -1)
