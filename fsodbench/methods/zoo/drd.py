"""FPD's direct-match variant: dense relation distillation (Hu et al., 2021) in place of FFA.

The variant was never released. This reconstruction has the size that FPD's Table 5 gives, and keeps B-CAS
and non-linear fusion.
"""

import math
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.aggregator import (
    Aggregator,
    add_bias,
    reshape_pair_weights,
    set_identity,
    to_maps,
    to_tokens,
)
from fsodbench.methods.contract import Pyramid, SupportFeatures
from fsodbench.methods.registry import Method, register, register_method
from fsodbench.methods.support_cells import SupportCells


@register("aggregator", "drd")
class DirectMatch(Aggregator):
    """Every query cell reads every class's support map; the read-outs' mean joins the cell's own value.

    Support maps come from the middle level, are averaged over shots as in DCNet, and are pooled over
    `support_pool` cells a side. There is no residual path and no gate.
    """

    def __init__(
        self,
        channels: int,
        levels: int,
        classes: int,
        *,
        key_width: PositiveInt = 256,
        support_pool: PositiveInt = 1,
        start: Literal["random", "identity"] = "random",
        mask_padding: bool = False,
    ) -> None:
        super().__init__(channels, levels, classes)
        self.mask_padding = mask_padding
        self.level = levels // 2
        self.support_pool = support_pool
        self.scale = key_width**-0.5
        self.query_key, self.support_key = (nn.Linear(channels, key_width, bias=False) for _ in range(2))
        self.query_value, self.support_value = (nn.Linear(channels, channels, bias=False) for _ in range(2))
        self.output = nn.Linear(2 * channels, channels)
        if start == "identity":
            for layer in (
                self.query_key,
                self.support_key,
                self.query_value,
                self.support_value,
                self.output,
            ):
                set_identity(layer)

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        cells = SupportCells.from_level(support, self.level, self.mask_padding)
        cells = cells.pool_mean(self.support_pool).average_shots()
        tokens = cells.tokens[:, 0]  # [N, hw, C]
        # The output layer is linear, so its read-out half can be applied here, once.
        values = self.support_value(tokens) @ self.output.weight[:, tokens.shape[-1] :].T
        memory = {"keys": self.support_key(tokens) * self.scale, "values": values}
        if (bias := cells.bias) is not None:
            memory["bias"] = bias.flatten(1)
        return memory

    def forward(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        ways, positions, channels = memory["values"].shape
        keys, values = memory["keys"].flatten(0, 1), memory["values"].flatten(0, 1) / ways

        def match_level(level: int, x: Tensor) -> Tensor:
            tokens = to_tokens(x)
            logits = (self.query_key(tokens) @ keys.T).unflatten(-1, (ways, positions))
            weights = add_bias(logits, memory.get("bias")).softmax(dim=-1)
            side = math.isqrt(positions)
            self.tap(
                "pairs", lambda: reshape_pair_weights(weights.transpose(1, 2), x, side), level, self.level
            )
            projected = F.linear(self.query_value(tokens), self.output.weight[:, :channels], self.output.bias)
            return to_maps(projected + weights.flatten(2) @ values, x)[:, None]

        return [match_level(level, x) for level, x in enumerate(query)]


register_method(
    Method(
        "drd", detector="rcnn", aggregator="drd", fusion="nlf", settings={"detector": {"pairing": "balanced"}}
    )
)
