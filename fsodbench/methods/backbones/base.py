"""What a detector needs of a backbone."""

from collections.abc import Iterable

from fsodbench.methods.contract import Images, Part, Pyramid, Support, SupportFeatures


class Backbone(Part):
    """`forward` maps `Images` to levels [B, channels, H, W], one for each of `strides`."""

    channels: int
    strides: tuple[int, ...]
    pretraining: str  # Results are grouped by it, because pre-training has included the "novel" classes.

    def calibrate(self, batches: Iterable[Images]) -> None:
        """Compute statistics of unlabelled training images, once, before any training."""

    def compute_support_levels(self, support: Support) -> Pyramid:
        levels: Pyramid = self(support.crops)
        return levels

    def encode(self, support: Support) -> SupportFeatures:
        ways, shots = support.boxes.shape[:2]
        levels = [x.view(ways, shots, *x.shape[1:]) for x in self.compute_support_levels(support)]
        return SupportFeatures(levels, self.strides, support.boxes, support.labels, support.visible_boxes)
