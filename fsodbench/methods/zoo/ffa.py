"""FPD: fine-grained feature aggregation, with B-CAS and non-linear fusion (Wang et al., 2024).

"Fine-Grained Prototypes Distillation for Few-Shot Object Detection", arXiv 2401.07629. The paper's equations
and its released code differ; `form` chooses between them, and the default is the code.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.aggregator import Aggregator, add_bias, to_maps, to_tokens
from fsodbench.methods.contract import Pyramid, SupportFeatures
from fsodbench.methods.ops.structures import map_tensors
from fsodbench.methods.registry import Method, register, register_method
from fsodbench.methods.support_cells import SupportCells

_TOP_POSITIONS = 20


@register("aggregator", "ffa")
class FFA(Aggregator):
    """Distil each class's supports into a few prototypes, then assign those to the query's cells.

    On a pyramid, prototypes come from the middle level and are assigned to every level.
    """

    finetune_settings = ("transfer",)
    # FPD trains on one shot of each class, and integrates shots at test time.
    inference_settings = ("shots",)

    def __init__(
        self,
        channels: int,
        levels: int,
        classes: int,
        *,
        queries_per_class: int = 5,
        key_width: int = 256,
        background_slots: int = 5,
        transfer: bool = True,
        shots: Literal["weighted", "mean"] = "weighted",
        form: Literal["released", "equations"] = "released",
        start: Literal["random", "identity"] = "random",
        mask_padding: bool = False,
    ) -> None:
        super().__init__(channels, levels, classes)
        self.mask_padding = mask_padding
        self.level = levels // 2
        self.transfer = transfer
        self.shots = shots
        self.released = form == "released"
        self.scale = key_width**-0.5
        self.queries = nn.Parameter(torch.randn(classes, queries_per_class, key_width))
        self.distil = nn.Linear(channels, key_width, bias=False)
        self.match = nn.Linear(channels, key_width, bias=False)
        self.background = nn.Parameter(torch.randn(background_slots, channels))
        # Starts at zero, so training begins from the unmodified detector (eq. 5).
        self.gate = nn.Parameter(torch.zeros(()))
        if self.released:
            self.background_key = nn.Linear(channels, key_width)
        else:
            self.class_embedding = nn.Parameter(torch.zeros(classes, 1, channels))
        if start == "identity":
            nn.init.eye_(self.match.weight)

    def _pool_support_cells(self, support: SupportFeatures) -> SupportCells:
        cells = SupportCells.from_level(support, self.level, self.mask_padding)
        return cells.pool_max(2 if self.released else 1)

    def compute_compatibility(self, logits: Tensor, bias: Tensor | None = None) -> Tensor:
        """How strongly a feature query responds to a support, from its scaled logits [..., hw]."""
        top, cells = add_bias(logits, bias).topk(min(_TOP_POSITIONS, logits.shape[-1]))
        if bias is not None:  # Weighted by visibility, because a small map has padding among its top cells.
            weights = bias.expand_as(logits).gather(-1, cells).softmax(dim=-1)
            top = logits.gather(-1, cells) * weights * top.shape[-1]
        return top.mean(dim=-1) if self.released else top.sum(dim=-1) / self.scale

    def distil_shots(self, support: SupportFeatures) -> tuple[Tensor, Tensor]:
        """Each shot's prototypes [N, K, queries, C] and their attention logits [N, K, queries, hw]."""
        return self._distil_cells(self._pool_support_cells(support), support.labels)

    def _distil_cells(self, cells: SupportCells, labels: Tensor) -> tuple[Tensor, Tensor]:
        maps, tokens = cells.maps, cells.tokens
        logits = self.queries.index_select(0, labels)[:, None] @ self.distil(tokens).mT * self.scale
        weights = add_bias(logits, cells.bias).softmax(dim=-1)
        self.tap("feature_query", lambda: weights.unflatten(-1, maps.shape[-2:]), support_level=self.level)
        return weights @ tokens, logits

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        cells = self._pool_support_cells(support)
        prototypes, logits = self._distil_cells(cells, support.labels)
        if prototypes.shape[1] == 1 or self.shots == "mean":
            prototypes = prototypes.mean(dim=1)
        else:
            compatibility = self.compute_compatibility(logits, cells.bias)
            shot_weights = ((2.0 if self.released else 1.0) * compatibility).softmax(dim=1)
            prototypes = (prototypes * shot_weights[..., None]).sum(dim=1)
        if not self.released:
            prototypes = prototypes + self.class_embedding.index_select(0, support.labels)
        return {"prototypes": prototypes, "keys": self.match(prototypes)}

    def forward(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        ways, per_class = memory["keys"].shape[:2]
        # As released, background slots have their own projection and no value: they only absorb attention.
        extra_keys = (self.background_key if self.released else self.match)(self.background)
        extra_values = torch.zeros_like(self.background) if self.released else self.background
        keys = (
            torch.cat([memory["keys"].flatten(0, 1), extra_keys]) * self.scale * (2 if self.released else 1)
        )
        keys = keys @ self.match.weight  # Projecting the few keys back spares projecting every query cell.
        values = torch.cat([memory["prototypes"].flatten(0, 1), extra_values])
        gated = self.gate * values

        def assign_prototypes(level: int, x: Tensor) -> Tensor:
            tokens = to_tokens(x)
            weights = (tokens @ keys.T).softmax(dim=-1)  # [B, HW, N * queries + slots]
            to_classes = weights[..., : ways * per_class].unflatten(-1, (ways, per_class))
            self.tap("attention", lambda: to_maps(to_classes.sum(dim=-1), x), level)
            self.tap("features", lambda: x.sum(dim=1), level)
            self.tap("assigned", lambda: to_maps(weights @ values, x).sum(dim=1), level)
            return to_maps(tokens + weights @ gated, x)[:, None]

        return [assign_prototypes(level, x) for level, x in enumerate(query)]

    def add_classes(self, support: SupportFeatures) -> None:
        base, per_class, width = self.queries.shape
        novel = torch.randn(len(support.labels) - base, per_class, width).to(self.queries)
        if self.transfer and base:
            rows = self.queries.flatten(0, 1)
            cells = map_tensors(self._pool_support_cells(support), lambda x: x[base:, 0])  # First shots.
            logits = rows @ self.distil(cells.tokens).mT * self.scale
            ranks = self.compute_compatibility(logits, cells.bias).argsort(descending=True)
            # The released code skips the best n and copies the next n.
            skipped = min(per_class, len(rows) - per_class) if self.released else 0
            novel = rows[ranks[:, skipped : skipped + per_class]]
        self.queries = nn.Parameter(torch.cat([self.queries, novel]))
        if not self.released:
            self.class_embedding = nn.Parameter(F.pad(self.class_embedding, (0, 0, 0, 0, 0, len(novel))))


register_method(
    Method(
        "ffa", detector="rcnn", aggregator="ffa", fusion="nlf", settings={"detector": {"pairing": "balanced"}}
    )
)
