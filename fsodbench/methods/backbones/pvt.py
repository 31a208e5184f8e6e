"""PVTv2 with linear attention (Wang et al., 2022), whose stages can also run on two branches at once."""

from pathlib import Path

import timm
import torch
from pydantic import PositiveInt
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import pvt_v2
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.backbones.downloads import fetch_timm_weights
from fsodbench.methods.contract import Images, Pyramid
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.registry import register

_MODEL = "pvt_v2_b2_li.in1k"
_MLP_RATIOS = (8, 8, 4, 4)
StageSizes = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]


def _project_keys(attention: pvt_v2.Attention, cells: Tensor) -> Tensor:
    """[B, G, H, W, C] -> [B, G, 49, 2 C]: the keys and the values of each map, pooled to 7 x 7."""
    assert attention.pool and attention.sr and attention.norm and attention.act
    pooled = attention.sr(attention.pool(cells.flatten(0, 1).movedim(-1, 1))).flatten(2).mT
    keys: Tensor = attention.kv(attention.act(attention.norm(pooled))).unflatten(0, cells.shape[:2])
    return keys


def _attend_jointly(attention: pvt_v2.Attention, cells: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """Cells [B, G, H, W, C] attend to their `own` keys and to the `other` branch's [B, 1, 49, 2 C]."""
    keys, values = torch.cat([own, other.to(own.dtype).expand_as(own)], dim=2).chunk(2, dim=3)
    inputs = (attention.q(cells).flatten(2, 3), keys, values)
    attended = F.scaled_dot_product_attention(
        *(x.flatten(0, 1).unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for x in inputs)
    )
    output: Tensor = attention.proj(attended.transpose(1, 2).reshape(cells.shape))
    return output


def _apply_mlp(block: pvt_v2.Block, cells: Tensor) -> Tensor:
    output: Tensor = block.mlp(block.norm2(cells).flatten(0, 1).flatten(1, 2), cells.shape[2:4])
    return cells + output.reshape(cells.shape)


class CrossStage(nn.Module):
    """One of PVT's four stages. `forward` is the original, on maps [B, C, H, W]."""

    def __init__(self, index: int, widths: StageSizes, depths: StageSizes, heads: StageSizes) -> None:
        super().__init__()
        self.index = index
        inputs, width = (3, *widths)[index : index + 2]
        self.layers = pvt_v2.PyramidVisionTransformerStage(
            inputs,
            width,
            depths[index],
            num_heads=heads[index],
            linear_attn=True,
            mlp_ratio=_MLP_RATIOS[index],
        )
        if index == 0:
            self.layers.downsample = pvt_v2.OverlapPatchEmbed(7, 4, inputs, width)
        self.branch_embeddings = nn.Parameter(0.02 * torch.randn(2, width))

    def load_weights(self, weights: str) -> None:
        """`weights` is "pretrained", "random" or the path of a state dict of timm's model."""
        if weights == "random":
            return
        path = fetch_timm_weights([_MODEL])[0] if weights == "pretrained" else str(Path(weights).expanduser())
        stored = timm.models.load_state_dict(path)
        for name, tensor in self.layers.state_dict().items():
            key = f"stages.{self.index}.{name}".replace("stages.0.downsample", "patch_embed")
            if key not in stored or stored[key].shape != tensor.shape:
                raise StudyError(
                    f"backbone.weights = {weights!r} has no {key} of shape {list(tensor.shape)}. Use a state "
                    f"dict of timm's {_MODEL}, with the default `widths` and `depths`."
                )
            tensor.copy_(stored[key])

    def forward(self, maps: Tensor) -> Tensor:
        outputs: Tensor = self.layers(maps)
        return outputs

    def run_branches(self, query: Tensor, support: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
        """Each of the query maps [B, R, C, H, W] and support maps [B, K, C, h, w] also attends to the mean
        keys and values of the other branch (Han et al., 2022). `is_valid` [B, R] selects those of the query.
        """
        assert self.layers.downsample is not None
        x, y = (
            self.layers.downsample(maps.flatten(0, 1)).unflatten(0, maps.shape[:2]) + embedding
            for maps, embedding in zip((query, support), self.branch_embeddings, strict=True)
        )  # [B, R or K, H, W, C]
        weights = (is_valid / is_valid.sum(dim=1, keepdim=True).clamp(min=1))[..., None, None]
        for block in self.layers.blocks:
            assert isinstance(block, pvt_v2.Block)
            x_norm, y_norm = block.norm1(x), block.norm1(y)
            x_keys, y_keys = _project_keys(block.attn, x_norm), _project_keys(block.attn, y_norm)
            x = x + _attend_jointly(block.attn, x_norm, x_keys, y_keys.mean(dim=1, keepdim=True))
            y = y + _attend_jointly(block.attn, y_norm, y_keys, (x_keys * weights).sum(dim=1, keepdim=True))
            x, y = _apply_mlp(block, x), _apply_mlp(block, y)
        return self.layers.norm(x).movedim(-1, 2), self.layers.norm(y).movedim(-1, 2)


@register("backbone", "pvt")
class PVT(Backbone):
    """The first three stages, with one level at stride 16. The default sizes are PVTv2-B2-Li's."""

    def __init__(
        self,
        *,
        weights: str = "pretrained",
        widths: StageSizes = (64, 128, 320, 512),
        depths: StageSizes = (3, 4, 6, 3),
        heads: StageSizes = (1, 2, 5, 8),
    ) -> None:
        super().__init__()
        if any(width % count for width, count in zip(widths, heads, strict=True)):
            raise StudyError(f"backbone.heads = {list(heads)} must divide backbone.widths = {list(widths)}.")
        self.weights = weights
        self.sizes = (widths, depths, heads)
        self.channels, self.strides = widths[2], (16,)
        self.pretraining = _MODEL if weights != "random" else "none"
        self.stages = nn.Sequential(*(CrossStage(index, *self.sizes) for index in range(3)))

    def list_stages(self) -> list[CrossStage]:
        return [stage for stage in self.stages if isinstance(stage, CrossStage)]

    def load_pretrained(self) -> None:
        for stage in self.list_stages():
            stage.load_weights(self.weights)

    def normalise_pixels(self, pixels: Tensor) -> Tensor:
        """[..., 3, height, width], RGB from 0 to 255."""
        mean, std = get_constant((IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD), pixels.device)[
            ..., None, None
        ]
        normalised: Tensor = (pixels / 255 - mean) / std
        return normalised

    def forward(self, images: Images) -> Pyramid:
        return [self.stages(images.transform_pixels(self.normalise_pixels))]
