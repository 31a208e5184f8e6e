"""A fixed-vocabulary Hugging Face detector, such as DETR, fine-tuned on the shots."""

from typing import Any

import torch
from torch import Tensor

from fsodbench.methods.contract import Batch, Boxes, FewShotDetector, Images, Memory
from fsodbench.methods.external.finetuning import TrainableNetwork
from fsodbench.methods.external.hub_network import (
    DEFAULT_CHECKPOINT,
    DEFAULT_SETTINGS,
    ClassNames,
    format_pretraining,
)
from fsodbench.methods.registry import Method, register, register_method

_OPTIMISER = {"optimiser": "adamw", "lr": 5e-5, "weight_decay": 1e-4, "clip_norm": 0.1, "batch": 2}


@register("detector", "transformers_finetuned")
class FinetunedTransformersDetector(FewShotDetector):
    """Its weights' shapes depend on the checkpoint, so its constructor loads that, unlike other parts'."""

    stages = ("finetune",)
    uses_support = False

    def __init__(
        self,
        *,
        checkpoint: str = DEFAULT_CHECKPOINT,
        classes: ClassNames | None = None,
        processor: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.pretraining = format_pretraining(checkpoint)
        self.network = TrainableNetwork(checkpoint, classes or {}, processor or {})

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        losses = [
            self.network.compute_loss(pixels, target, batch.support.class_names)
            for pixels, target in zip(batch.images.pixels, batch.targets, strict=True)
        ]
        return {"detection": torch.stack(losses).mean()}

    def detect(self, images: Images, memory: Memory) -> list[Boxes]:
        return self.network.detect_images(images, memory, self.max_detections)


register_method(
    Method(
        "transformers_finetuned",
        "transformers_finetuned",
        recipes={
            "*": DEFAULT_SETTINGS | {"finetune": _OPTIMISER | {"steps": 300, "cosine": True}},
            "tiny": {"finetune": _OPTIMISER},
        },
        is_adapter=True,
    )
)
