"""The linear classifier and box regressor over region vectors."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.contract import Part
from fsodbench.methods.registry import register

DELTA_UNITS = (0.1, 0.1, 0.2, 0.2)
MASKED_LOGIT = -1e4  # Has probability 0 in a softmax, and is finite.
COSINE_HEAD = {"cosine_scale": 20.0, "keep_base_rows": True}  # TFA's settings.


@register("head", "regions")
class RegionHead(Part):
    """One logit for each class and, last, the background; four deltas for each class or for all.

    With `cosine_scale`, a logit is that many times the cosine between the vector and the class's row.
    New classes restart every row from random, as the released code does, unless `keep_base_rows` is set;
    `keep_regressor` exempts the regressor alone. With `split_inputs`, the regressor reads the first half of
    each vector and the classifier the second. `meta_width` is that of the class vectors, or 0 without any.
    """

    def __init__(
        self,
        width: int,
        classes: int,
        meta_width: int,
        *,
        shared_boxes: bool = False,
        keep_base_rows: bool = False,
        keep_regressor: bool = False,
        cosine_scale: float | None = None,
        classifier_std: PositiveFloat = 0.01,
        split_inputs: bool = False,
    ) -> None:
        super().__init__()
        self.width = width
        self.meta_width = meta_width
        self.has_meta = meta_width > 0
        self.shared_boxes = shared_boxes
        self.keep_base_rows = keep_base_rows
        self.keep_regressor = keep_regressor
        self.cosine_scale = cosine_scale
        self.classifier_std = classifier_std
        self.split_inputs = split_inputs
        self.input_width = width // 2 if split_inputs else width
        self._create_layers(classes)

    def _create_layers(self, classes: int) -> None:
        self.classes = classes
        self.classifier = nn.Linear(self.input_width, classes + 1)
        self.regressor = nn.Linear(self.input_width, 4 if self.shared_boxes else 4 * max(classes, 1))
        for layer, std in ((self.classifier, self.classifier_std), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)
        # Classifies the class vectors, in training only, which keeps them distinct.
        self.meta = nn.Linear(self.meta_width, max(classes, 1)) if self.has_meta else None

    @torch.no_grad()
    def add_classes(self, classes: int) -> None:
        old = self.state_dict()
        base_count = self.classes
        self._create_layers(classes)
        self.to(old["classifier.weight"].device)
        for name, grown in self.state_dict().items():
            if not (self.keep_base_rows or (self.keep_regressor and name.startswith("regressor"))):
                continue
            if name.startswith("classifier"):
                grown[:base_count], grown[-1] = old[name][:base_count], old[name][-1]
            else:
                grown[: len(old[name])] = old[name]

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [..., classes + 1] and deltas [..., classes, 4], or [..., 1, 4] with `shared_boxes`."""
        return self.compute_logits(vectors), self.compute_deltas(vectors)

    def compute_logits(self, vectors: Tensor) -> Tensor:
        vectors = vectors[..., -self.input_width :]
        if self.cosine_scale is None:
            logits: Tensor = self.classifier(vectors)
        else:
            directions = F.normalize(self.classifier.weight, dim=1)
            logits = self.cosine_scale * F.linear(F.normalize(vectors, dim=-1), directions)
        return logits.float()

    def compute_deltas(self, vectors: Tensor) -> Tensor:
        deltas: Tensor = self.regressor(vectors[..., : self.input_width]).unflatten(-1, (-1, 4))
        return deltas.float()

    def select_rows(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's logit, the background's and its deltas, as weights [N, 6, D] and biases [N, 6]."""

        def gather_class_rows(logits: Tensor, deltas: Tensor) -> Tensor:
            logit_rows = logits[torch.stack([labels, torch.full_like(labels, -1)], dim=1)]
            delta_rows = deltas.view(-1, 4, *deltas.shape[1:])[labels * (not self.shared_boxes)]
            return torch.cat([logit_rows, delta_rows], dim=1)

        padding = self.width - self.input_width
        weights = F.pad(self.classifier.weight, (padding, 0)), F.pad(self.regressor.weight, (0, padding))
        return gather_class_rows(*weights), gather_class_rows(self.classifier.bias, self.regressor.bias)


def select_class_outputs(logits: Tensor, deltas: Tensor, labels: Tensor) -> Tensor:
    """[B, R, N, 6]: for each of `labels`, its logit, the background's and its deltas, of a head's outputs."""
    class_logits = logits[..., labels, None]
    deltas = deltas.expand(-1, -1, logits.shape[-1] - 1, -1)[:, :, labels]
    return torch.cat([class_logits, logits[..., -1:, None].expand_as(class_logits), deltas], dim=3)
