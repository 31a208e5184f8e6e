"""ScaleMix: one aggregator for small and large objects, the problem that XQSA's authors left open.

This is not a published method. It joins FRW's channel gate, which they found best on large objects, to
attention across scales, their best on small ones. The attention reads a few prototypes, as FFA's does, so the
work that XQSA repeats for each class can go to a block that all classes share.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from fsodbench.errors import StudyError
from fsodbench.methods.aggregator import Aggregator, select_cells, set_identity, to_maps, to_tokens
from fsodbench.methods.contract import Pyramid, SupportFeatures
from fsodbench.methods.registry import Method, register, register_method
from fsodbench.methods.support_cells import compute_cell_overlaps

_MATCH_LOGIT = 4.0  # At the start, a cell must match the prototypes by this much to prefer them to none.
_BIAS_UNIT = 4.0  # Logits are large beside the weights, so their biases must move faster.


def _compute_log_coverage(boxes: Tensor, side: int, stride: int) -> Tensor:
    """The logarithm of each support cell's area inside its object: [N, K, 4] -> [N, K, 1, hw]."""
    return (compute_cell_overlaps(boxes, side, stride) + 1e-6).flatten(-2)[:, :, None].log()


@register("aggregator", "scalemix")
class ScaleMix(Aggregator):
    """Gate each query cell by the class, and add the class's prototypes, of any level, that it matches.

    Every level gives `prototypes` of them, so the finest does not dominate. `context_width` is that
    of the shared block, which lets a cell see its neighbours first. Zero leaves either part out.
    """

    per_class = True

    def __init__(
        self,
        channels: int,
        levels: int,
        classes: int,
        *,
        prototypes: NonNegativeInt = 4,
        context_width: NonNegativeInt = 96,
        gate: bool = True,
    ) -> None:
        super().__init__(channels, levels, classes)
        if not (gate or prototypes):
            raise StudyError("ScaleMix needs its gate or some prototypes to tell classes apart.")
        self.gate = gate
        self.has_attention = prototypes > 0
        self.scale = channels**-0.5
        width = context_width
        self.context = None
        if width:
            middle = nn.Conv2d(width, width, 3, padding=1)
            self.context = nn.Sequential(
                nn.Conv2d(channels, width, 1), nn.ReLU(), middle, nn.ReLU(), nn.Conv2d(width, channels, 1)
            )
        self.query_norm = nn.LayerNorm(channels)
        self.mlp = nn.Sequential(nn.Linear(channels, channels), nn.ReLU(), nn.Linear(channels, channels))
        if self.has_attention:
            self.queries = nn.Parameter(torch.randn(prototypes, channels) / 2)
            self.support_norm = nn.LayerNorm(channels)
            self.to_key, self.to_value = (
                nn.Linear(channels, channels, bias=False),
                nn.Linear(channels, channels),
            )
            self.level_bias = nn.Parameter(torch.zeros(levels, levels * prototypes, 1))
            self.no_match = nn.Linear(channels, 1)
            set_identity(self.to_key)
            set_identity(self.to_value)
            nn.init.normal_(self.to_value.bias)  # Any match then adds one direction, whatever the class.
            nn.init.zeros_(self.no_match.weight)
            nn.init.constant_(self.no_match.bias, _MATCH_LOGIT + math.log(levels * prototypes))

    def _add_context(self, maps: Tensor) -> Tensor:
        return maps if self.context is None else maps + self.context(maps.flatten(0, -4)).view_as(maps)

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        gates, distilled = [], []
        for maps, stride in zip(support.levels, support.strides, strict=True):
            tokens = to_tokens(self._add_context(maps))  # [N, K, hw, C]
            log_coverage = _compute_log_coverage(support.boxes, maps.shape[-1], stride)
            gates.append(2 * (log_coverage.softmax(dim=-1) @ tokens).sigmoid().mean(dim=1))
            if self.has_attention:
                weights = (self.queries @ tokens.mT * self.scale + log_coverage).softmax(dim=-1)
                distilled.append((weights @ tokens).mean(dim=1))
        memory = {"gates": torch.stack(gates, dim=1)}  # [N, levels, 1, C]
        if self.has_attention:
            prototypes = self.support_norm(torch.cat(distilled, dim=1))  # [N, levels * prototypes, C]
            memory |= {"keys": self.to_key(prototypes) * self.scale, "values": self.to_value(prototypes)}
        return memory

    def forward(self, query: Pyramid, memory: dict[str, Tensor], *, has_context: bool = False) -> Pyramid:
        return [
            self._mix_level(level, x if has_context else self._add_context(x), memory)
            for level, x in enumerate(query)
        ]

    def forward_cells(self, query: Pyramid, memory: dict[str, Tensor], indices: list[Tensor]) -> Pyramid:
        cells = select_cells([self._add_context(x) for x in query], indices)
        return self.forward(cells, memory, has_context=True)

    def for_query(self, query: Pyramid) -> Callable[[dict[str, Tensor]], Pyramid]:
        return partial(self, [self._add_context(x) for x in query], has_context=True)

    def _mix_level(self, level: int, x: Tensor, memory: dict[str, Tensor]) -> Tensor:
        tokens = self.query_norm(to_tokens(x))[:, None]  # [B, 1, HW, C]
        gates = memory["gates"][:, level].to(tokens.dtype)
        mixed = tokens * (gates if self.gate else torch.ones_like(gates))
        if self.has_attention:
            logits = (
                memory["keys"] @ tokens.mT + _BIAS_UNIT * self.level_bias[level]
            )  # [B, N, prototypes, HW]
            no_match = self.no_match(tokens).mT.expand(-1, len(gates), -1, -1)
            weights = torch.cat([logits, no_match], dim=2).softmax(dim=2)[:, :, :-1]
            self.tap("attention", lambda: weights.sum(dim=2).unflatten(-1, x.shape[-2:]), level)
            mixed = mixed + weights.mT @ memory["values"]
        return to_maps(mixed + self.mlp(mixed), x)


register_method(
    Method("scalemix", detector="fcos", aggregator="scalemix", settings={"detector": {"balanced": True}})
)
