"""The backbone of single-level DETR."""

from torch import Tensor

from fsodbench.methods.backbones import caffe
from fsodbench.methods.backbones.resnet import TwoStemResNet
from fsodbench.methods.contract import Pyramid
from fsodbench.methods.registry import register


@register("backbone", "resnet_c5")
class ResNetC5(TwoStemResNet):
    """One level at stride 32, from ResNet's last stage."""

    def __init__(self, *, depth: caffe.Depth = 101, width: int = 64, weights: str = "pretrained") -> None:
        super().__init__(depth, width, weights, pad_to=1, support_stem=False)
        self.channels, self.strides = 32 * width, (32,)
        self.layer4 = caffe.create_stage(16 * width, 8 * width, caffe.BLOCKS[depth][3], stride=2)
        self.layer2.requires_grad_(False)

    def apply_stages(self, x: Tensor) -> Pyramid:
        return [self.layer4(self.layer3(self.layer2(self.layer1(x))))]
