"""Region stages that keep the 7 x 7 map of each box, for the relation head."""

from abc import ABC, abstractmethod

from pydantic import PositiveInt
from torch import Tensor

from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.conditioned.relation import MAP_SIDE
from fsodbench.methods.contract import Pyramid
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.rcnn.layer4 import ResNetStage
from fsodbench.methods.rcnn.regions import RegionStage, pool_with_margin
from fsodbench.methods.registry import register


class MapStage(RegionStage, ABC):
    """A region's vector is the mean of its map."""

    @abstractmethod
    def compute_maps(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        """[B, R, 7, 7, width] for boxes [B, R, 4]."""

    def forward(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        return self.compute_maps(levels, boxes).mean(dim=(2, 3))


@register("regions", "layer4_maps")
class ResNetMaps(MapStage):
    """ResNet's fourth stage on 14 x 14 bins."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.stage = ResNetStage(backbone)
        self.width = self.stage.width

    def compute_maps(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        bins = roi_align(levels, self.stage.strides, boxes, None, 2 * MAP_SIDE, step=2)
        maps: Tensor = self.stage.layer4(bins).movedim(1, -1).unflatten(0, boxes.shape[:2])
        return maps


@register("regions", "pooled_maps")
class PooledMaps(MapStage):
    """5 x 5 bins and a margin of one, from the finest level on which the box spans at most `span_cells`."""

    def __init__(self, backbone: Backbone, *, span_cells: PositiveInt = 8) -> None:
        super().__init__()
        self.width = backbone.channels
        self.strides = backbone.strides
        self.span_cells = span_cells

    def compute_maps(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        return pool_with_margin(levels, self.strides, boxes, MAP_SIDE - 2, self.span_cells)
