"""The papers' trained backbones: ResNet C4 for R-CNN, and ResNet with a feature pyramid for R-CNN or FCOS."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from fsodbench.methods.backbones import caffe
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.contract import Images, Pyramid, Support
from fsodbench.methods.ops.backend import get_backend
from fsodbench.methods.registry import register

_MSRA_MEAN_BGR = (103.530, 116.280, 123.675)


class CaffeResNet(Backbone):
    """The stem and first three stages. They read BGR from 0 to 255, less a mean and not scaled."""

    mean_bgr: Tensor

    def __init__(self, depth: int, width: int, weights: str, pad_to: int, mean_bgr: Sequence[float]) -> None:
        super().__init__()
        self.depth = depth
        self.weights = weights
        self.pad_to = pad_to
        self.pretraining = f"imagenet resnet{depth} (caffe)" if weights != "random" else "none"
        self.register_buffer("mean_bgr", torch.tensor(mean_bgr).view(3, 1, 1), persistent=False)
        blocks = caffe.BLOCKS[depth]
        self.conv1, self.bn1 = caffe.create_convolution(3, width, 7), caffe.FrozenNorm(width, gain=1 / 64)
        self.layer1 = caffe.create_stage(width, width, blocks[0], stride=1)
        self.layer2 = caffe.create_stage(4 * width, 2 * width, blocks[1], stride=2)
        self.layer3 = caffe.create_stage(8 * width, 4 * width, blocks[2], stride=2)
        for frozen in (self.conv1, self.layer1):
            frozen.requires_grad_(False)

    def load_pretrained(self) -> None:
        caffe.load_imagenet_weights(self, self.depth, self.weights)

    def normalise_pixels(self, images: Images, pad_to: int) -> Tensor:
        return images.transform_pixels(lambda x: x.flip(1) - self.mean_bgr, pad_to)

    def apply_stem(self, x: Tensor, conv: nn.Conv2d) -> Tensor:
        y = get_backend().convolve(x, *self.bn1.fold_into(conv), stride=2)
        return F.max_pool2d(y, 3, stride=2, padding=1).relu_()


class TwoStemResNet(CaffeResNet):
    """With `support_stem`, supports enter through a stem of their own, with a mask of the object."""

    def __init__(self, depth: int, width: int, weights: str, pad_to: int, support_stem: bool) -> None:
        super().__init__(depth, width, weights, pad_to, _MSRA_MEAN_BGR)
        self.support_conv = nn.Conv2d(4, width, 7, bias=False) if support_stem else None

    def apply_stages(self, x: Tensor) -> Pyramid:
        raise NotImplementedError

    def forward(self, images: Images) -> Pyramid:
        return self.apply_stages(self.apply_stem(self.normalise_pixels(images, self.pad_to), self.conv1))

    def build_support_input(self, support: Support) -> Tensor:
        """[N * K, 4, side, side]: the colours, then 1 inside the object's box."""
        colours = self.normalise_pixels(support.crops, pad_to=1)
        x1, y1, x2, y2 = support.boxes.long().reshape(-1, 4, 1, 1, 1).unbind(dim=1)
        positions = torch.arange(colours.shape[-1], device=colours.device)
        mask = (x1 <= positions) & (positions < x2) & (y1 <= positions[:, None]) & (positions[:, None] < y2)
        return torch.cat([colours, mask], dim=1).contiguous(memory_format=torch.channels_last)

    def compute_support_levels(self, support: Support) -> Pyramid:
        if self.support_conv is None:
            return super().compute_support_levels(support)
        return self.apply_stages(self.apply_stem(self.build_support_input(support), self.support_conv))


@register("backbone", "resnet_c4")
class ResNetC4(TwoStemResNet):
    """One level at stride 16."""

    def __init__(
        self,
        *,
        depth: caffe.Depth = 101,
        width: int = 64,
        weights: str = "pretrained",
        pad_to: int = 1,
        support_stem: bool = True,
    ) -> None:
        super().__init__(depth, width, weights, pad_to, support_stem)
        self.channels, self.strides = 16 * width, (16,)
        self.layer2.requires_grad_(False)

    def apply_stages(self, x: Tensor) -> Pyramid:
        return [self.layer3(self.layer2(self.layer1(x)))]


@register("backbone", "resnet_fpn_p2")
class ResNetFPNP2(TwoStemResNet):
    """Levels P2 to P6, as in TFA. P6 is every second cell of P5."""

    def __init__(
        self,
        *,
        depth: caffe.Depth = 101,
        width: int = 64,
        weights: str = "pretrained",
        channels: int = 256,
        pad_to: int = 32,
        support_stem: bool = False,
    ) -> None:
        super().__init__(depth, width, weights, pad_to, support_stem)
        self.channels, self.strides = channels, (4, 8, 16, 32, 64)
        self.layer4 = caffe.create_stage(16 * width, 8 * width, caffe.BLOCKS[depth][3], stride=2)
        self.fpn = FeaturePyramidNetwork([width * x for x in (4, 8, 16, 32)], channels, LastLevelMaxPool())

    def apply_stages(self, x: Tensor) -> Pyramid:
        maps = OrderedDict()
        for index, stage in enumerate((self.layer1, self.layer2, self.layer3, self.layer4)):
            maps[f"p{index + 2}"] = x = stage(x)
        return list(self.fpn(maps).values())


@register("backbone", "resnet_fpn")
class ResNetFPN(CaffeResNet):
    """Levels P3 to P5."""

    def __init__(
        self, *, depth: caffe.Depth = 50, width: int = 64, weights: str = "pretrained", channels: int = 256
    ) -> None:
        super().__init__(depth, width, weights, pad_to=32, mean_bgr=(102.9801, 115.9465, 122.7717))
        self.channels, self.strides = channels, (8, 16, 32)
        self.layer4 = caffe.create_stage(16 * width, 8 * width, caffe.BLOCKS[depth][3], stride=2)
        self.fpn = FeaturePyramidNetwork([8 * width, 16 * width, 32 * width], channels)

    def forward(self, images: Images) -> Pyramid:
        c3 = self.layer2(self.layer1(self.apply_stem(self.normalise_pixels(images, self.pad_to), self.conv1)))
        c4 = self.layer3(c3)
        return list(self.fpn(OrderedDict(p3=c3, p4=c4, p5=self.layer4(c4))).values())
