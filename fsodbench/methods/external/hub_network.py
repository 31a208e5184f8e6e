"""A `transformers` detector with its processor, and the detections of one image."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsodbench.errors import StudyError, format_unknown_name
from fsodbench.methods.contract import Boxes, Images, Memory, Size

DEFAULT_CHECKPOINT = "facebook/detr-resnet-50"
# The processor resizes each image itself, so `query` only limits the resolution of training images.
DEFAULT_SETTINGS: dict[str, Any] = {
    "query": {"short_side_px": 800, "long_side_px": 1333, "antialias": True},
    "support": {"mode": "same_size", "side_px": 64},
}
ClassNames = dict[str, str | tuple[str, ...]]  # By class: a model's labels, or prompts.


class HubNetwork(nn.Module, ABC):
    """It computes in float32 under any precision: bfloat16 would move a corner by several pixels."""

    def __init__(self, model: Any, image_processor: Any, processor_options: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.image_processor = image_processor
        self.processor_options = processor_options
        valid_names = image_processor.valid_kwargs.__annotations__
        if unknown_names := sorted(
            processor_options.keys() - valid_names
        ):  # The processor would ignore them.
            raise StudyError(
                format_unknown_name("key of `detector.processor`:", unknown_names[0], valid_names)
            )

    @abstractmethod
    def detect_classes(self, pixels: Tensor, size: Size, class_names: Sequence[str]) -> Boxes:
        """Detections in RGB `pixels` [3, height, width], scaled to `size`, in any order.

        Their labels index `class_names`.
        """

    def detect_images(self, images: Images, memory: Memory, max_detections: int) -> list[Boxes]:
        """The result of `FewShotDetector.detect`, from the images at their original resolution."""
        results = []
        for pixels, size in zip(images.load_originals(), images.original_sizes, strict=True):
            detections = self.detect_classes(pixels, size, memory.class_names)
            order = detections.scores.argsort(descending=True, stable=True)
            rows = order[torch.isin(detections.labels[order], memory.labels)][:max_detections]
            results.append(Boxes(detections.boxes[rows], detections.scores[rows], detections.labels[rows]))
        return results

    def run_model(self, pixels: Tensor, **inputs: Any) -> Any:
        """The model's outputs for one image."""
        options = {"return_tensors": "pt", "input_data_format": "channels_first", **self.processor_options}
        with torch.autocast(self.model.device.type, enabled=False):
            image_inputs = self.image_processor(pixels.cpu().to(torch.uint8), **options)
            return self.model(**image_inputs.to(self.model.device), **inputs)

    def post_process(self, outputs: Any, size: Size) -> Boxes:
        """Every detection of the processor's own post-processing, labelled with output indices."""
        (result,) = self.image_processor.post_process_object_detection(
            outputs, threshold=0.0, target_sizes=[size]
        )
        return Boxes(result["boxes"], result["scores"], result["labels"])


def get_names(mapping: ClassNames, class_name: str) -> tuple[str, ...]:
    """The entries of `class_name` in `mapping`; empty if it has none."""
    names = mapping.get(class_name, ())
    return (names,) if isinstance(names, str) else names


def format_pretraining(checkpoint: str) -> str:
    """The name of `checkpoint` in reports, which hold no absolute path."""
    return Path(checkpoint).resolve().name if Path(checkpoint).is_dir() else checkpoint
