"""DANA: dual-awareness attention (Chen et al., 2021), in the shapes that AAF gives it on FCOS.

Centring, scale and softmax are the original's. AAF normalises over cells, classes, shots and images at once,
which leaves little but the pooled term; `spatial = false` is that pooled term alone.
"""

import math
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from fsodbench.methods.aggregator import (
    Aggregator,
    BackgroundAttenuation,
    add_bias,
    apply_shot_attention,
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


def _centre_tokens(tokens: Tensor) -> Tensor:
    return tokens - tokens.mean(dim=-2, keepdim=True)


@register("aggregator", "dana")
class DANA(Aggregator):
    """Multiply each query cell by the support features that it attends to, on its own level, shot by shot."""

    per_class = True

    def __init__(
        self,
        channels: int,
        levels: int,
        classes: int,
        *,
        key_width: PositiveInt = 64,
        spatial: bool = True,
        support_pool: PositiveInt = 1,
        start: Literal["random", "identity"] = "random",
        mask_padding: bool = False,
    ) -> None:
        super().__init__(channels, levels, classes)
        self.mask_padding = mask_padding
        self.spatial = spatial
        self.support_pool = support_pool
        self.scale = key_width**-0.5
        self.attenuate = nn.ModuleList(BackgroundAttenuation(channels) for _ in range(levels))
        self.to_query, self.to_key = nn.Linear(channels, key_width), nn.Linear(channels, key_width)
        self.relevance = nn.Linear(channels, 1)
        if start == "identity":
            set_identity(self.to_query)
            set_identity(self.to_key)

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        memory = {}
        for level, attenuate in enumerate(self.attenuate):
            cells = SupportCells.from_level(support, level, self.mask_padding).pool_mean(self.support_pool)
            if (bias := cells.bias) is not None:
                memory[f"bias{level}"] = bias
            tokens = attenuate(cells.tokens, bias)  # [N, K, hw, C]
            relevance = add_bias(self.relevance(tokens).mT, bias).softmax(dim=-1)
            memory[f"pooled{level}"] = 0.1 * (relevance @ tokens).mean(dim=1)
            memory[f"keys{level}"] = _centre_tokens(self.to_key(tokens)) * self.scale
            memory[f"values{level}"] = tokens / tokens.shape[1]
        return memory

    def forward(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        return self._modulate_cells(query, query, memory)

    def forward_cells(self, query: Pyramid, memory: dict[str, Tensor], indices: list[Tensor]) -> Pyramid:
        return self._modulate_cells(select_cells(query, indices), query, memory)

    def _modulate_cells(self, cells: Pyramid, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        """`cells` are some or all of `query`, whose mean centres them."""

        def modulate_level(level: int, x: Tensor) -> Tensor:
            tokens = to_tokens(x)
            attended = memory[f"pooled{level}"]
            if self.spatial:
                queries = self.to_query(tokens) - self.to_query(
                    to_tokens(query[level]).mean(dim=1, keepdim=True)
                )
                keys, bias = memory[f"keys{level}"], memory.get(f"bias{level}")

                def compute_first_shot_maps() -> Tensor:
                    weights = compute_attention_weights(
                        queries, keys[:, 0], None if bias is None else bias[:, 0]
                    )
                    return reshape_pair_weights(weights, x, math.isqrt(keys.shape[2]))

                self.tap("pairs", compute_first_shot_maps, level, level)
                attended = attended + apply_shot_attention(queries, keys, memory[f"values{level}"], bias)
            return to_maps(tokens[:, None] * attended, x)

        return [modulate_level(level, x) for level, x in enumerate(cells)]


register_method(Method("dana", detector="fcos", aggregator="dana"))
