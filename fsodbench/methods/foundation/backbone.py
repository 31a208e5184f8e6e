"""The backbone part that gives a detector the outputs of `FoundationTrunk`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from fsodbench.errors import StudyError
from fsodbench.methods.contract import Images, Part, Target
from fsodbench.methods.foundation.trunk import FoundationOutputs, FoundationTrunk
from fsodbench.methods.registry import register

_LAPTOP = {"backbone": {"kind": "foundation"}, "query": {"short_side_px": 640, "long_side_px": 640}}
# The settings of this backbone's methods, by recipe.
RECIPES: dict[str, Any] = {
    "laptop": _LAPTOP,
    "demo": _LAPTOP,
    "foundation": _LAPTOP | {"backbone": {"kind": "foundation", "model": "vit_base_patch14_dinov2.lvd142m"}},
    "tiny": {
        "backbone": {
            "kind": "foundation",
            "model": "test_vit",
            "weights": "random",
            "feature_scale": 1.0,
            "detector_side_px": 64,
        }
    },
}


@register("backbone", "foundation")
class FoundationBackbone(Part):
    """`model` is a timm vision transformer. The other two are repositories on the Hugging Face Hub.

    The square root of a model's input area is `feature_scale` or `mask_scale` times the query's long side,
    or is `detector_side_px`. With `weights = "random"`, small untrained models replace those two.
    """

    def __init__(
        self,
        *,
        model: str = "vit_small_patch14_dinov2.lvd142m",
        segmenter: str = "facebook/sam2.1-hiera-tiny",
        source_detector: str = "facebook/detr-resnet-50",
        weights: Literal["pretrained", "random"] = "pretrained",
        feature_scale: PositiveFloat = 0.66,
        mask_scale: PositiveFloat = 0.8,
        detector_side_px: PositiveInt = 560,
    ) -> None:
        super().__init__()
        for name, source in (("segmenter", segmenter), ("source_detector", source_detector)):
            if Path(source).is_dir():  # Jobs and cached outputs are keyed by the name.
                raise StudyError(
                    f"backbone.{name} must be a repository on the Hub, but {source} is a directory."
                )
        self.trunk = FoundationTrunk(
            weights, (model, feature_scale), (segmenter, mask_scale), (source_detector, detector_side_px)
        )
        self.channels = self.trunk.channels
        self.pretraining = (
            "none" if weights == "random" else " and ".join((model, segmenter, source_detector))
        )

    def calibrate(self, batches: Iterable[Images]) -> None:
        """It has no statistics: its detectors take theirs from the shots' images."""

    def forward(self, images: Images) -> list[FoundationOutputs]:
        if images.is_padded:  # Maps of different sizes cannot be stacked, as each covers exactly its image.
            return [self(Images.of([pixels]))[0] for pixels in images.pixels]
        features, *levels, detections = (x.float() for x in self.trunk.compute_maps(images))
        grid = (features.shape[2], features.shape[3])
        return [
            FoundationOutputs(cells, grid, [x[index] for x in levels], rows[:, :4], rows[:, 4:])
            for index, (cells, rows) in enumerate(
                zip(features.flatten(2).mT, detections[..., 0].mT, strict=True)
            )
        ]

    def encode_examples(
        self, examples: Iterable[tuple[Images, Target]]
    ) -> Iterator[tuple[FoundationOutputs, Target]]:
        """Each image's outputs, and its target with coordinates as fractions."""
        for images, target in examples:
            extents = images.extents.repeat(1, 2)
            yield (
                self(images)[0],
                replace(target, boxes=target.boxes / extents, ignored=target.ignored / extents),
            )


def require_foundation_backbone(backbone: Part) -> FoundationBackbone:
    if not isinstance(backbone, FoundationBackbone):
        raise StudyError('This detector needs backbone.kind = "foundation".')
    return backbone
