"""Any pretrained Hugging Face detector, such as DETR, OWLv2 or Grounding DINO, without training."""

from typing import Any, ClassVar

from fsodbench.errors import StudyError
from fsodbench.methods.contract import Boxes, ExternalModel, FewShotDetector, Images, Memory
from fsodbench.methods.external.fixed_vocabulary import OTHER_LABELS, FixedVocabularyNetwork
from fsodbench.methods.external.hub_models import load_hub_object
from fsodbench.methods.external.hub_network import (
    DEFAULT_CHECKPOINT,
    DEFAULT_SETTINGS,
    ClassNames,
    HubNetwork,
    format_pretraining,
)
from fsodbench.methods.external.text_prompts import TEXT_PROMPTED_NETWORKS
from fsodbench.methods.registry import Method, register, register_method


class FrozenNetwork(ExternalModel):
    network: HubNetwork

    def __init__(self, checkpoint: str, classes: ClassNames, processor: dict[str, Any], prompt: str) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.classes = classes
        self.processor = processor
        self.prompt = prompt
        self.pretraining = format_pretraining(checkpoint)

    def load_pretrained(self) -> None:
        model_type = load_hub_object("AutoConfig", self.checkpoint).model_type
        if network_type := TEXT_PROMPTED_NETWORKS.get(model_type):
            self.network = network_type(self.checkpoint, self.classes, self.processor, self.prompt)
        elif self.prompt != "{}":
            raise StudyError(f"`detector.prompt` is set, but {self.checkpoint} takes no text.")
        else:
            self.network = FixedVocabularyNetwork(self.checkpoint, self.classes, self.processor)
        self.eval()


@register("detector", "transformers")
class TransformersDetector(FewShotDetector):
    """Detect classes by name. `classes` gives a class other labels or prompts than its own name."""

    stages = ()
    uses_support = False
    allows_zero_shots = True
    inference_settings = ("classes", "prompt", "processor")
    # No vocabulary has the conformance checks' classes.
    conformance_settings: ClassVar[dict[str, Any]] = {
        "detector": {"classes": {"red": OTHER_LABELS, "green": (), "blue": ()}}
    }

    def __init__(
        self,
        *,
        checkpoint: str = DEFAULT_CHECKPOINT,
        classes: ClassNames | None = None,
        prompt: str = "{}",
        processor: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if "{}" not in prompt:
            raise StudyError(f"`detector.prompt` must contain {{}} for the class name, got {prompt!r}.")
        self.frozen = FrozenNetwork(checkpoint, classes or {}, processor or {}, prompt)

    def detect(self, images: Images, memory: Memory) -> list[Boxes]:
        return self.frozen.network.detect_images(images, memory, self.max_detections)


register_method(Method("transformers", "transformers", recipes={"*": DEFAULT_SETTINGS}, is_adapter=True))
