"""The region stage of FPN detectors: RoIAlign on one level, then two fully connected layers."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.contract import Pyramid
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.rcnn.regions import MLPStage
from fsodbench.methods.registry import register

_MAX_SPAN_CELLS = 28  # A box of 224 pixels is the smallest on stride 16 (Lin et al., 2017, eq. 1).
_LEVEL_COUNT = 4  # A fifth level serves only the RPN.


def _create_layer(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_uniform_(layer.weight, a=1)
    nn.init.zeros_(layer.bias)
    return layer


@register("regions", "fully_connected")
class FullyConnectedStage(MLPStage):
    """`box_branch` prepends the outputs of two more layers, for a head with `split_inputs`."""

    def __init__(
        self,
        backbone: Backbone,
        *,
        bins: PositiveInt = 7,
        hidden: PositiveInt = 1024,
        box_branch: bool = False,
    ) -> None:
        super().__init__()
        self.width = hidden * (1 + box_branch)
        self.strides = backbone.strides[:_LEVEL_COUNT]
        self.bins = bins
        inputs = bins**2 * backbone.channels
        self.fc1 = _create_layer(inputs, hidden)
        self.fc2 = _create_layer(hidden, hidden)
        self.box_layers = None
        if box_branch:
            self.box_layers = nn.Sequential(
                _create_layer(inputs, hidden), nn.ReLU(), _create_layer(hidden, hidden), nn.ReLU()
            )

    @property
    def output_layer(self) -> nn.Linear:
        return self.fc2

    def pool_bins(self, levels: Pyramid, boxes: Tensor, level: int | None, bins: int) -> Tensor:
        """[B * R, C, bins, bins], from `level`, or else from the level that each box's area selects."""
        if level is not None:
            return roi_align([levels[level]], [self.strides[level]], boxes, None, bins)
        max_sides = get_constant(tuple(_MAX_SPAN_CELLS * x for x in self.strides[:-1]), boxes.device)
        sides = torch.mul(*(boxes[..., 2:] - boxes[..., :2]).unbind(dim=-1)).sqrt()
        box_levels = torch.bucketize(sides, max_sides, right=True)
        return roi_align(levels[:_LEVEL_COUNT], self.strides, boxes, box_levels, bins)

    def compute_hidden(self, levels: Pyramid, boxes: Tensor, level: int | None) -> tuple[Tensor, Tensor]:
        cells = self.pool_bins(levels, boxes, level, self.bins).movedim(1, -1).reshape(*boxes.shape[:2], -1)
        hidden = self.fc1(cells).relu()
        return hidden[..., :0] if self.box_layers is None else self.box_layers(cells), hidden
