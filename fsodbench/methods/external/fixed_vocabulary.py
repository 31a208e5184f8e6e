"""`transformers` detectors with a fixed list of labels, such as DETR, and the mapping of those to classes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsodbench.data.files import format_truncated_list
from fsodbench.data.names import match_class
from fsodbench.errors import StudyError, format_unknown_name
from fsodbench.methods.contract import Boxes, Size
from fsodbench.methods.external.hub_models import load_hub_model, load_hub_object
from fsodbench.methods.external.hub_network import ClassNames, HubNetwork, get_names

OTHER_LABELS = "*"  # In `detector.classes`: every label that no class has.
UNMAPPED = -1


def map_vocabulary(vocabulary: Sequence[str], class_names: Sequence[str], mapping: ClassNames) -> list[int]:
    """The index in `class_names` of each label in `vocabulary`, or `UNMAPPED`.

    A class gets its entries in `mapping`, or else the label of its name, if `mapping` leaves that unused.
    """
    labels = list(dict.fromkeys(vocabulary))
    class_indices: dict[str, int] = {}
    for index, class_name in enumerate(class_names):
        for name in get_names(mapping, class_name):
            if (label := name if name == OTHER_LABELS else match_class(name, labels)) is None:
                raise StudyError(format_unknown_name("label in `detector.classes`:", name, labels))
            if class_indices.setdefault(label, index) != index:
                raise StudyError(
                    f"`detector.classes` gives the label {label!r} to both "
                    f"{class_names[class_indices[label]]!r} and {class_name!r}."
                )
    for index, class_name in enumerate(class_names):
        if class_name not in mapping and (label := match_class(class_name, labels)):
            class_indices.setdefault(label, index)
    default_index = class_indices.get(OTHER_LABELS, UNMAPPED)
    return [class_indices.get(label, default_index) for label in vocabulary]


class FixedVocabularyNetwork(HubNetwork):
    def __init__(self, checkpoint: str, mapping: ClassNames, processor_options: Mapping[str, Any]) -> None:
        model = load_hub_model("AutoModelForObjectDetection", checkpoint)
        super().__init__(model, load_hub_object("AutoImageProcessor", checkpoint), processor_options)
        self.mapping = mapping
        self.vocabulary = [model.config.id2label.get(index, "") for index in range(model.config.num_labels)]
        self._output_classes: dict[tuple[str, ...], list[int]] = {}

    def get_output_classes(self, class_names: Sequence[str]) -> list[int]:
        """The cached result of `assign_outputs`."""
        if (key := tuple(class_names)) not in self._output_classes:
            self._output_classes[key] = self.assign_outputs(key)
        return self._output_classes[key]

    def assign_outputs(self, class_names: Sequence[str]) -> list[int]:
        """The index in `class_names` of each of the model's outputs, or `UNMAPPED`."""
        output_classes = map_vocabulary(self.vocabulary, class_names, self.mapping)
        unmapped_names = [name for index, name in enumerate(class_names) if index not in output_classes]
        advice = "set `detector.classes`, or use the method transformers_finetuned"
        if len(unmapped_names) == len(class_names):
            raise StudyError(f"The model has no label for {format_truncated_list(class_names)}; {advice}.")
        if unexpected_names := [name for name in unmapped_names if name not in self.mapping]:
            logging.getLogger("fsodbench").warning(
                "The model has no label for %s, which it cannot detect; %s.",
                format_truncated_list(unexpected_names),
                advice,
            )
        return output_classes

    def compute_outputs(self, pixels: Tensor, output_classes: Tensor) -> Any:
        return self.run_model(pixels)

    def detect_classes(self, pixels: Tensor, size: Size, class_names: Sequence[str]) -> Boxes:
        output_classes = torch.tensor(self.get_output_classes(class_names), device=self.model.device)
        detections = self.post_process(self.compute_outputs(pixels, output_classes), size)
        return Boxes(detections.boxes, detections.scores, output_classes[detections.labels])
