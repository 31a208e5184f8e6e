"""Fine-tuning of a fixed-vocabulary `transformers` detector, with the model's own loss."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from fsodbench.errors import StudyError
from fsodbench.methods.contract import Target
from fsodbench.methods.external.fixed_vocabulary import UNMAPPED, FixedVocabularyNetwork, map_vocabulary
from fsodbench.methods.external.hub_network import ClassNames


class TrainableNetwork(FixedVocabularyNetwork):
    """A class without a label reuses an unmapped output, so no architecture's head has to be replaced."""

    def __init__(self, checkpoint: str, mapping: ClassNames, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, mapping, processor_options)
        self.register_state_dict_post_hook(_remove_tied_parameters)  # type: ignore[no-untyped-call]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():  # Each forward pass has one image, too few for batch statistics.
            if getattr(module, "track_running_stats", False):
                module.eval()
        return self

    def assign_outputs(self, class_names: Sequence[str]) -> list[int]:
        output_classes = map_vocabulary(self.vocabulary, class_names, self.mapping)
        free_outputs = [index for index, label in enumerate(output_classes) if label == UNMAPPED]
        new_classes = [label for label in range(len(class_names)) if label not in output_classes]
        if len(new_classes) > len(free_outputs):
            raise StudyError(
                f"{len(new_classes)} classes have no label in the model, which has only {len(free_outputs)} "
                "unmapped outputs; use a `detector.checkpoint` with more labels."
            )
        for label in new_classes:
            output_classes[free_outputs.pop()] = label
        return output_classes

    def compute_outputs(self, pixels: Tensor, output_classes: Tensor) -> Any:
        """Unmapped outputs are removed, as if the head had only the classes' rows and that of no object."""
        outputs = self.run_model(pixels)
        outputs.logits[..., : len(output_classes)].masked_fill_(output_classes == UNMAPPED, -torch.inf)
        return outputs

    def compute_loss(self, pixels: Tensor, target: Target, class_names: Sequence[str]) -> Tensor:
        """The loss on one image. It has no ignore regions, so their pixels get the mean colour."""
        output_classes = self.get_output_classes(class_names)
        class_outputs = [output_classes.index(label) for label in target.labels.tolist()]
        is_hidden = _rasterise_boxes(target.ignored, pixels) & ~_rasterise_boxes(target.boxes, pixels)
        pixels = torch.where(is_hidden, pixels.float().mean(dim=(1, 2), keepdim=True), pixels)
        scale = target.boxes.new_tensor([pixels.shape[2], pixels.shape[1]] * 2)
        labels = {
            "class_labels": target.labels.new_tensor(class_outputs),
            "boxes": box_convert(target.boxes / scale, "xyxy", "cxcywh"),
        }
        loss: Tensor = self.run_model(pixels, labels=[labels]).loss
        return loss


def _rasterise_boxes(boxes: Tensor, pixels: Tensor) -> Tensor:
    """[height, width]: whether each pixel of `pixels` is in one of `boxes`."""
    mask = pixels.new_zeros(pixels.shape[1:], dtype=torch.bool)
    for x1, y1, x2, y2 in boxes.clamp(min=0).round().long().tolist():
        mask[y1:y2, x1:x2] = True
    return mask


def _remove_tied_parameters(module: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """Keep one name of each parameter: safetensors rejects tensors that share memory."""
    unique_names = dict(module.named_parameters())
    for name, _parameter in module.named_parameters(remove_duplicate=False):
        if name not in unique_names:
            del state[prefix + name]
