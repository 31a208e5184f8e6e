"""The encoder and decoder of Deformable DETR, on one level and without box refinement.

The encoder is split inside its first layer, between the attention and the feed-forward network, so that a
detector can condition the cells there.
"""

import math
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.contract import Part
from fsodbench.methods.detr.attention import DeformableAttention, Grid, encode_positions
from fsodbench.methods.ops.random import draw_uniform
from fsodbench.methods.registry import register

_NORM_GROUP_WIDTH = 8
_PRIOR_PROBABILITY = 0.01
_PRIOR_SIDE_LOGIT = -2.0


class SeededDropout:
    """Dropout for one step. Masks depend on the sequences' `seeds` [P] and on the number of earlier calls."""

    def __init__(self, rate: float, seeds: Tensor | None) -> None:
        self._rate = rate
        self._seeds = seeds
        self._call_count = 0

    def __call__(self, x: Tensor) -> Tensor:
        if self._seeds is None or not self._rate:
            return x
        self._call_count += 1
        uniform = draw_uniform(self._seeds + (self._call_count << 32), "dropout", x[0].numel())
        return x * (uniform >= self._rate).view(x.shape) / (1 - self._rate)


NO_DROPOUT = SeededDropout(0.0, None)


class EncoderLayer(nn.Module):
    """Deformable attention and a feed-forward network, each followed by a residual sum and a layer norm."""

    def __init__(self, width: int, hidden: int, heads: int, points: int) -> None:
        super().__init__()
        self.attention = DeformableAttention(width, heads, points)
        self.expand, self.contract = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.attention_norm, self.output_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        for layer in (self.expand, self.contract):
            nn.init.xavier_uniform_(layer.weight)

    def attend_cells(self, x: Tensor, grid: Grid, dropout: SeededDropout) -> Tensor:
        attended = self.attention(x + grid.encode_cells(x.shape[-1]), grid.centres, x, grid)
        output: Tensor = self.attention_norm(x + dropout(attended))
        return output

    def apply_feed_forward(self, x: Tensor, dropout: SeededDropout) -> Tensor:
        output: Tensor = self.output_norm(x + dropout(self.contract(dropout(self.expand(x).relu()))))
        return output


class DecoderLayer(EncoderLayer):
    """The object queries attend to each other first, and their deformable attention reads the cells."""

    def __init__(self, width: int, hidden: int, heads: int, points: int) -> None:
        super().__init__(width, hidden, heads, points)
        self.heads = heads
        self.to_query, self.to_key, self.to_value, self.to_output = (
            nn.Linear(width, width) for _ in range(4)
        )
        self.query_norm = nn.LayerNorm(width)

    def forward(
        self, x: Tensor, codes: Tensor, references: Tensor, cells: Tensor, grid: Grid, dropout: SeededDropout
    ) -> Tensor:
        inputs = (self.to_query(x + codes), self.to_key(x + codes), self.to_value(x))
        mixed = F.scaled_dot_product_attention(
            *(y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in inputs)
        )
        x = self.query_norm(x + dropout(self.to_output(mixed.transpose(1, 2).flatten(2))))
        x = self.attention_norm(x + dropout(self.attention(x + codes, references, cells, grid)))
        return self.apply_feed_forward(x, dropout)


@register("transformer", "deformable")
class DeformableTransformer(Part):
    """Each of `queries` object queries predicts one box, and one logit for each of `class_slots`.

    `freeze_sampling` freezes the layers that predict reference points and offsets.
    """

    def __init__(
        self,
        channels: int,
        *,
        width: PositiveInt = 256,
        hidden: PositiveInt = 1024,
        heads: PositiveInt = 8,
        points: PositiveInt = 4,
        encoder_layers: PositiveInt = 6,
        decoder_layers: PositiveInt = 6,
        queries: PositiveInt = 300,
        class_slots: PositiveInt = 5,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        freeze_sampling: bool = False,
    ) -> None:
        super().__init__()
        if width % heads or width % _NORM_GROUP_WIDTH:
            raise StudyError(
                f"transformer.width = {width} must be a multiple of {_NORM_GROUP_WIDTH} and of "
                f"transformer.heads = {heads}."
            )
        self.width = width
        self.queries = queries
        self.class_slots = class_slots
        self.dropout = dropout
        self.projection = nn.Sequential(
            nn.Conv2d(channels, width, 1), nn.GroupNorm(width // _NORM_GROUP_WIDTH, width)
        )
        sizes = (width, hidden, heads, points)
        encoder = [EncoderLayer(*sizes) for _ in range(encoder_layers)]
        decoder = [DecoderLayer(*sizes) for _ in range(decoder_layers)]
        self.encoder, self.decoder = nn.ModuleList(encoder), nn.ModuleList(decoder)
        self._encoder_layers = tuple(encoder)  # The same modules, with their type.
        self.reference = nn.Linear(width, 2)
        nn.init.xavier_uniform_(self.reference.weight)
        nn.init.zeros_(self.reference.bias)
        # One bias for all slots, because a slot has no fixed class.
        self.classifier = nn.Linear(width, class_slots, bias=False)
        self.class_bias = nn.Parameter(torch.full((1,), -math.log(1 / _PRIOR_PROBABILITY - 1)))
        box_layer = nn.Linear(width, 4)
        nn.init.zeros_(box_layer.weight)
        box_layer.bias.data = torch.tensor([0, 0, _PRIOR_SIDE_LOGIT, _PRIOR_SIDE_LOGIT])
        self.regressor = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), box_layer
        )
        for module in (self.reference, *(layer.attention.offsets for layer in (*encoder, *decoder))):
            module.requires_grad_(not freeze_sampling)

    def embed_cells(self, maps: Tensor, grid: Grid, dropout: SeededDropout) -> Tensor:
        """[P, C, H, W] -> [P, T, width]: the cells after the first layer's attention."""
        return self._encoder_layers[0].attend_cells(self.projection(maps).flatten(2).mT, grid, dropout)

    def forward(self, cells: Tensor, grid: Grid, dropout: SeededDropout) -> tuple[Tensor, Tensor]:
        """Each decoder layer's logits [L, P, Q, class_slots] and boxes [L, P, Q, 4], from embedded cells.

        Boxes are centres and sides, as fractions of their image.
        """
        first, *rest = self._encoder_layers
        cells = first.apply_feed_forward(cells, dropout)
        for encoder_layer in rest:
            cells = encoder_layer.apply_feed_forward(
                encoder_layer.attend_cells(cells, grid, dropout), dropout
            )
        codes = encode_positions(torch.arange(self.queries, device=cells.device), self.width)
        reference_logits = self.reference(codes).float()  # [Q, 2]
        references = reference_logits.sigmoid() * grid.extents
        x, outputs = codes.expand(len(cells), -1, -1), []
        for decoder_layer in self.decoder:
            outputs.append(x := decoder_layer(x, codes, references, cells, grid, dropout))
        states = torch.stack(outputs)
        boxes = (self.regressor(states).float() + F.pad(reference_logits, (0, 2))).sigmoid()
        return self.classifier(states).float() + self.class_bias, boxes
