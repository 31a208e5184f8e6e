"""The part that mixes support features into the query's, and the tap through which its attention is seen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.contract import FewShotDetector, Part, Pyramid, SupportFeatures
from fsodbench.methods.registry import register

TapKey = tuple[str, int, int]  # Kind, query level, support level.


class Tap:
    """Collects attention maps while it is recording, and costs nothing otherwise.

    | Kind | Shape | Meaning |
    |---|---|---|
    | `pairs` | [B, N, H, W, h, w] | From each query cell to each support cell |
    | `attention` | [B, N, H, W] | From each query cell to a class as a whole |
    | `feature_query` | [N, K, queries, h, w] | From learned queries to each support cell |
    | `features`, `assigned` | [B, H, W] | The query map, and what is added to it, summed over channels |
    """

    def __init__(self) -> None:
        self._maps: dict[TapKey, Tensor] | None = None

    def __call__(self, kind: str, maps: Callable[[], Tensor], level: int = 0, support_level: int = 0) -> None:
        if self._maps is not None:
            self._maps[kind, level, support_level] = maps().detach().float()

    @contextmanager
    def record_maps(self) -> Iterator[dict[TapKey, Tensor]]:
        self._maps = {}
        try:
            yield self._maps
        finally:
            self._maps = None


@register("aggregator", "none")
class Aggregator(Part):
    """Maps query levels [B, C, H, W] to [B, G, C, H, W]. This base class leaves them as they are."""

    per_class: ClassVar[bool] = False  # G is N if true, else 1.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "forward" in vars(cls) and "forward_cells" not in vars(cls):  # A parent's would bypass `forward`.
            cls.forward_cells = Aggregator.forward_cells  # type: ignore[method-assign]

    def __init__(self, channels: int, levels: int, classes: int) -> None:
        super().__init__()
        self.tap = Tap()

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        """What `forward` needs of the supports. Row n of every tensor depends on class n alone."""
        return {}

    def add_classes(self, support: SupportFeatures) -> None:
        """Grow any per-class parameters to all the classes of `support`, which has one shot of each."""

    def forward(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        return [x[:, None] for x in query]

    def forward_cells(self, query: Pyramid, memory: dict[str, Tensor], indices: list[Tensor]) -> Pyramid:
        """`forward` at each level's flat `indices` [B, S], as [B, G, C, 1, S]. Override it for speed."""
        return select_cells(self(query, memory), indices)

    def for_query(self, query: Pyramid) -> Callable[[dict[str, Tensor]], Pyramid]:
        """`forward` on one query, for each chunk of classes. Override it to do the work they share once."""
        return partial(self, query)


def get_aggregator(model: FewShotDetector) -> Aggregator | None:
    aggregator = getattr(model, "aggregator", None)
    return aggregator if isinstance(aggregator, Aggregator) else None


def to_tokens(maps: Tensor) -> Tensor:
    """[..., C, H, W] -> [..., HW, C]; a view when the maps are channels-last."""
    return maps.flatten(-2).mT


def to_maps(tokens: Tensor, like: Tensor) -> Tensor:
    """[..., HW, C] -> [..., C, H, W], on the grid of `like`."""
    maps: Tensor = tokens.mT.unflatten(-1, like.shape[-2:])
    return maps


def select_cells(levels: Pyramid, indices: list[Tensor]) -> Pyramid:
    """Each level's [B, ..., C, H, W] -> [B, ..., C, 1, S], at its flat `indices` [B, S]."""
    selected = []
    for maps, index in zip(levels, indices, strict=True):
        tokens = to_tokens(maps)
        rows = index.view(len(index), *[1] * (tokens.ndim - 3), -1, 1)
        selected.append(
            tokens.gather(-2, rows.expand(*tokens.shape[:-2], -1, tokens.shape[-1])).mT.unsqueeze(-2)
        )
    return selected


def pool_supports(maps: Tensor, cells: int, pool: Callable[..., Tensor] = F.avg_pool2d) -> Tensor:
    """Support maps [N, K, C, h, w], pooled over windows of `cells` a side."""
    if cells == 1:
        return maps
    window = min(cells, *maps.shape[-2:])
    return pool(maps.flatten(0, 1), window).view(*maps.shape[:3], *(s // window for s in maps.shape[-2:]))


def add_bias(logits: Tensor, bias: Tensor | None) -> Tensor:
    return logits if bias is None else logits + bias.to(logits.dtype)


def compute_attention_weights(query: Tensor, keys: Tensor, bias: Tensor | None = None) -> Tensor:
    """softmax(query keys^T + bias): [B, T, d], [N, S, d], [N, 1, S] -> [B, N, T, S]."""
    return add_bias(query[:, None] @ keys.mT, bias).softmax(dim=-1)


def apply_attention(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """Values [N, S, C] weighted by `compute_attention_weights`: [B, N, T, C]. Scale the keys first."""
    if query.is_cpu:
        # The fused CPU kernel is slower than two products when there are few keys.
        return compute_attention_weights(query, keys, bias) @ values
    shape = (len(query), len(keys), -1, -1)
    mask = None if bias is None else bias.to(query.dtype)[None]
    return F.scaled_dot_product_attention(
        query[:, None].expand(shape), keys.expand(shape), values.expand(shape), mask, scale=1.0
    )


def apply_shot_attention(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """`apply_attention` summed over the shots of keys [N, K, S, d], values [N, K, S, C] and their bias."""
    if not query.is_cpu:
        logits: Tensor = F.linear(query, keys.flatten(0, 2), None if bias is None else bias.flatten())
        logits = logits.unflatten(-1, keys.shape[:3])  # [B, T, N, K, S]
        return logits.softmax(dim=-1).flatten(3).transpose(1, 2) @ values.flatten(1, 2)
    # One product sums over shots and cells. Classes go one at a time, so that the weights stay in the cache.
    outputs = []
    for way, (class_keys, class_values) in enumerate(zip(keys, values, strict=True)):
        logits = F.linear(query, class_keys.flatten(0, 1), None if bias is None else bias[way].flatten())
        logits = logits.view(*query.shape[:2], *class_keys.shape[:2])
        outputs.append(logits.softmax(dim=-1).flatten(2) @ class_values.flatten(0, 1))
    return torch.stack(outputs, dim=1)


def reshape_pair_weights(weights: Tensor, query: Tensor, support_side: int) -> Tensor:
    """Weights [B, N, HW, hw] in the tap's `pairs` shape."""
    return weights.reshape(*weights.shape[:2], *query.shape[-2:], support_side, support_side)


def set_identity(layer: nn.Linear, gain: float = 1.0, offset: int = 0) -> None:
    """Make a layer copy its inputs from `offset` onward, times `gain`, and nothing else."""
    with torch.no_grad():
        layer.weight.zero_()[:, offset:].diagonal().fill_(gain)
        if layer.bias is not None:
            layer.bias.zero_()


class BackgroundAttenuation(nn.Module):
    """Add a tenth of a map's attention-pooled vector to each of its cells (Chen et al., 2021, DAnA)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.score = nn.Linear(channels, 1)

    def forward(self, tokens: Tensor, bias: Tensor | None = None) -> Tensor:
        summary = add_bias(self.score(tokens).mT, bias).softmax(dim=-1) @ tokens  # [..., 1, C]
        return tokens + 0.1 * F.leaky_relu(summary)
