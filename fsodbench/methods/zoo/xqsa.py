"""XQSA: cross-scale query-support alignment for small objects (Le Jeune and Mokraoui, 2023).

The authors released no code for it. This reconstruction follows their slides and, where those are silent,
a block in a third party's fork of their framework; `merge` chooses between the two accounts of fusion.
"""

import math
from dataclasses import replace
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fsodbench.methods.aggregator import (
    Aggregator,
    BackgroundAttenuation,
    apply_attention,
    compute_attention_weights,
    reshape_pair_weights,
    select_cells,
    set_identity,
    to_maps,
    to_tokens,
)
from fsodbench.methods.contract import Pyramid, SupportFeatures
from fsodbench.methods.registry import Method, register, register_method
from fsodbench.methods.support_cells import SupportCells


@register("aggregator", "xqsa")
class XQSA(Aggregator):
    """Each query cell attends to a class's support cells of all levels at once.

    The paper's three parts are `cross_scale`, `merge` and `attenuation`. With one level there is nothing to
    cross. `shots` averages the supports before attention, or the outputs after it.
    """

    per_class = True

    def __init__(
        self,
        channels: int,
        levels: int,
        classes: int,
        *,
        cross_scale: bool = True,
        merge: Literal["residual_mlp", "concat_linear", "none"] = "residual_mlp",
        attenuation: Literal["both", "support", "off"] = "both",
        shots: Literal["mean_first", "per_shot"] = "mean_first",
        support_pool: PositiveInt = 1,
        start: Literal["random", "identity"] = "random",
        mask_padding: bool = False,
    ) -> None:
        super().__init__(channels, levels, classes)
        self.mask_padding = mask_padding
        self.cross_scale = cross_scale
        self.merge = merge
        self.attenuation = attenuation
        self.shots = shots
        self.support_pool = support_pool
        if attenuation != "off":
            self.attenuate = nn.ModuleList(BackgroundAttenuation(channels) for _ in range(levels))
        self.query_norm, self.support_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.to_query, self.to_key, self.to_value = (
            nn.Linear(channels, channels, bias=False) for _ in range(3)
        )
        self.to_output = nn.Linear(channels, channels)
        if merge == "residual_mlp":
            hidden, output = nn.Linear(channels, channels), nn.Linear(channels, channels)
            self.mlp = nn.Sequential(nn.LayerNorm(channels), hidden, nn.GELU(), output)
        elif merge == "concat_linear":
            self.joins = nn.ModuleList(nn.Linear(2 * channels, channels) for _ in range(levels))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        # On frozen features, random projections take thousands of steps to match a plain dot product.
        matched = (self.to_query, self.to_key, self.to_output) if start == "identity" else ()
        for layer in (self.to_value, *matched):
            set_identity(layer)

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        memory = {}
        for level in range(len(support.levels)):
            cells = SupportCells.from_level(support, level, self.mask_padding).pool_mean(self.support_pool)
            tokens = cells.tokens  # [N, K, hw, C]
            if self.attenuation != "off":
                tokens = self.attenuate[level](tokens, cells.bias)
            cells = replace(cells, maps=to_maps(self.support_norm(tokens), cells.maps))
            if self.shots == "mean_first":
                cells = cells.average_shots()
            if (bias := cells.bias) is not None:
                memory[f"bias{level}"] = bias
            tokens = cells.tokens
            # With one head, W_Q folds into the keys and W_O into the values.
            memory[f"keys{level}"] = self.to_key(tokens) @ self.to_query.weight * tokens.shape[-1] ** -0.5
            memory[f"values{level}"] = self.to_output(self.to_value(tokens))
        return memory

    def forward(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        return self._align_levels(self._attenuate_query(query), memory)

    def forward_cells(self, query: Pyramid, memory: dict[str, Tensor], indices: list[Tensor]) -> Pyramid:
        return self._align_levels(select_cells(self._attenuate_query(query), indices), memory)

    def _attenuate_query(self, query: Pyramid) -> Pyramid:
        if self.attenuation != "both":
            return query
        return [to_maps(self.attenuate[level](to_tokens(x)), x) for level, x in enumerate(query)]

    def _align_levels(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        all_levels = range(len(query))
        return [
            self._align_level(i, x, memory, all_levels if self.cross_scale else range(i, i + 1))
            for i, x in enumerate(query)
        ]

    def _align_level(self, level: int, x: Tensor, memory: dict[str, Tensor], support_levels: range) -> Tensor:
        tokens = self.query_norm(to_tokens(x))
        keys, values = (
            torch.cat([memory[f"{name}{i}"] for i in support_levels], dim=2) for name in ("keys", "values")
        )
        biases: list[Tensor | None] = [None] * keys.shape[1]
        if self.mask_padding:
            biases = list(torch.cat([memory[f"bias{i}"] for i in support_levels], dim=3).unbind(dim=1))
        shots = list(zip(keys.unbind(dim=1), values.unbind(dim=1), biases, strict=True))
        counts = [memory[f"keys{i}"].shape[2] for i in support_levels]
        for position, support_level in enumerate(support_levels):

            def compute_first_shot_maps(position: int = position) -> Tensor:
                weights = compute_attention_weights(tokens, keys[:, 0], biases[0]).split(counts, dim=-1)
                return reshape_pair_weights(weights[position], x, math.isqrt(counts[position]))

            self.tap("pairs", compute_first_shot_maps, level, support_level)
        first, *rest = (
            self._merge_features(level, tokens[:, None], apply_attention(tokens, *shot)) for shot in shots
        )
        return to_maps(sum(rest, first) / len(shots) if rest else first, x)

    def _merge_features(self, level: int, query: Tensor, aligned: Tensor) -> Tensor:
        """[B, 1, HW, C], [B, N, HW, C] -> [B, N, HW, C]"""
        merged: Tensor = aligned
        if self.merge == "residual_mlp":
            merged = query.to(aligned.dtype) + aligned
            merged = merged + self.mlp(merged)
        elif self.merge == "concat_linear":
            merged = self.joins[level](torch.cat([query.expand_as(aligned), aligned], dim=-1))
        return merged


register_method(Method("xqsa", detector="fcos", aggregator="xqsa"))
