"""`transformers` detectors that take the class names as text: OWL-ViT, OWLv2 and Grounding DINO."""

from collections.abc import Iterator, Mapping, Sequence
from threading import Lock
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from fsodbench.errors import StudyError
from fsodbench.methods.contract import Boxes, Size
from fsodbench.methods.external.hub_models import load_hub_model, load_hub_object
from fsodbench.methods.external.hub_network import ClassNames, HubNetwork, get_names

# Prediction threads share one tokenizer, and each call changes its padding and truncation state.
_tokenizer_lock = Lock()


class TextPromptedNetwork(HubNetwork):
    def __init__(
        self, checkpoint: str, mapping: ClassNames, processor_options: Mapping[str, Any], template: str
    ) -> None:
        model = load_hub_model("AutoModelForZeroShotObjectDetection", checkpoint)
        processor = load_hub_object("AutoProcessor", checkpoint)
        super().__init__(model, processor.image_processor, processor_options)
        self.tokenizer = processor.tokenizer
        self.mapping = mapping
        self.template = template

    def build_prompts(self, class_names: Sequence[str]) -> tuple[list[str], Tensor]:
        """Every prompt, and the index in `class_names` of each."""
        pairs = [
            (self.template.replace("{}", name), index)
            for index, class_name in enumerate(class_names)
            for name in get_names(self.mapping, class_name) or [class_name.replace("_", " ")]
        ]
        prompts, class_indices = zip(*pairs, strict=True)
        return list(prompts), torch.tensor(class_indices, device=self.model.device)

    def tokenize_text(self, text: str | list[str], **options: Any) -> Any:
        with _tokenizer_lock:
            return self.tokenizer(text, return_tensors="pt", **options).to(self.model.device)


class OwlNetwork(TextPromptedNetwork):
    """Each prompt is encoded separately, and each box takes its highest-scoring prompt."""

    def detect_classes(self, pixels: Tensor, size: Size, class_names: Sequence[str]) -> Boxes:
        prompts, prompt_classes = self.build_prompts(class_names)
        max_length = self.model.config.text_config.max_position_embeddings
        tokens = self.tokenize_text(prompts, padding="max_length", truncation=True, max_length=max_length)
        outputs = self.run_model(pixels, input_ids=tokens.input_ids, attention_mask=tokens.attention_mask)
        detections = self.post_process(outputs, size)
        return Boxes(detections.boxes, detections.scores, prompt_classes[detections.labels])


class GroundingDinoNetwork(TextPromptedNetwork):
    """The prompts form one caption, and a box's score for a prompt is the mean over that prompt's tokens.

    The processor's post-processing returns phrases, which can be part of a prompt or span several.
    """

    def detect_classes(self, pixels: Tensor, size: Size, class_names: Sequence[str]) -> Boxes:
        prompts, prompt_classes = self.build_prompts(class_names)
        phrases = [prompt.lower().replace(".", " ").strip() for prompt in prompts]
        parts = []
        for span in self._split_phrases(phrases):
            tokens, token_weights = self._encode_caption(phrases[span])
            outputs = self.run_model(pixels, **tokens)
            # [R, tokens] @ [tokens, prompts] -> [R, prompts]
            with torch.autocast(self.model.device.type, enabled=False):
                scores = outputs.logits[0, :, : len(token_weights)].sigmoid() @ token_weights
            boxes = box_convert(outputs.pred_boxes[0], "cxcywh", "xyxy") * scores.new_tensor(size[::-1] * 2)
            for label in prompt_classes[span].unique():
                class_scores = scores[:, prompt_classes[span] == label].amax(dim=1)
                parts.append((boxes, class_scores, label.expand(len(boxes))))
        return Boxes(*map(torch.cat, zip(*parts, strict=True)))

    def _split_phrases(self, phrases: Sequence[str]) -> Iterator[slice]:
        """Consecutive spans of `phrases` whose captions fit the model's `max_text_len`."""
        capacity = self.model.config.max_text_len - self.tokenizer.num_special_tokens_to_add()
        start = token_total = 0
        for index, phrase in enumerate(phrases):
            token_count = self.tokenize_text(f"{phrase}.", add_special_tokens=False).input_ids.numel()
            if not 1 < token_count <= capacity:
                raise StudyError(
                    f"The prompt {phrase!r} has {token_count - 1} tokens, expected 1 to {capacity - 1}; "
                    "give its class another name in `detector.classes`."
                )
            if token_total + token_count > capacity:
                yield slice(start, index)
                start, token_total = index, 0
            token_total += token_count
        yield slice(start, None)

    def _encode_caption(self, phrases: Sequence[str]) -> tuple[Any, Tensor]:
        """The model's text inputs, and weights [tokens, phrases] that average over each phrase's tokens."""
        tokens = self.tokenize_text(". ".join(phrases) + ".", return_offsets_mapping=True)
        token_starts, token_ends = tokens.pop("offset_mapping")[0, :, None].unbind(dim=2)
        lengths = token_starts.new_tensor([len(phrase) for phrase in phrases])
        phrase_ends = (lengths + len(". ")).cumsum(dim=0) - len(". ")
        is_member = (token_ends > phrase_ends - lengths) & (token_starts < phrase_ends)
        return tokens, is_member / is_member.sum(dim=0)


TEXT_PROMPTED_NETWORKS: dict[str, type[OwlNetwork | GroundingDinoNetwork]] = {  # By `model_type`.
    "owlvit": OwlNetwork,
    "owlv2": OwlNetwork,
    "grounding-dino": GroundingDinoNetwork,
    "mm-grounding-dino": GroundingDinoNetwork,
}
