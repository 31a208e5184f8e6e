"""The base class of R-CNN methods that learn novel classes by fine-tuning alone."""

from typing import Any

import torch
from torch import Tensor

from fsodbench.errors import StudyError
from fsodbench.methods.contract import Support
from fsodbench.methods.rcnn.detector import RCNN


class TransferRCNN(RCNN):
    """It has no aggregator or fusion. Labels below `base_count` are those of the base classes."""

    base_count: Tensor

    def __init__(self, *parts: Any, **settings: Any) -> None:
        super().__init__(*parts, **settings)
        if self.is_conditioned:
            raise StudyError(f'{type(self).__name__} needs aggregator.kind and fusion.kind to be "none".')
        self.register_buffer("base_count", torch.tensor(self.head.classes))

    def add_classes(self, support: Support) -> None:
        self.base_count.fill_(self.head.classes)
        super().add_classes(support)

    def get_base_mask(self) -> Tensor:
        """[classes + 1]: whether each logit is a base class's."""
        return torch.arange(self.head.classes + 1, device=self.base_count.device) < self.base_count
