"""TFA's FPN detector, and the sizes of the methods that are built on it or on the C4 detector."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import MultiScaleRoIAlign, roi_align

from fsodbench.methods.backbones.resnet import ResNetC4, ResNetFPNP2
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Images, Target, Targets
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.rcnn.fully_connected import FullyConnectedStage
from fsodbench.methods.rcnn.head import RegionHead
from fsodbench.methods.rcnn.layer4 import ResNetStage
from fsodbench.methods.rcnn.levelwise_rpn import LevelwiseRPN
from fsodbench.methods.rcnn.rpn import RPN, AnchorOutputs

PYRAMID = SimpleNamespace(channels=3, strides=(4, 8, 16, 32, 64))
EXTENTS = torch.tensor([[640.0, 640]])


def count_layer(inputs, outputs, kernel=1):
    return (inputs * kernel**2 + 1) * outputs


RESNET_101 = 44_549_160 - count_layer(2048, 1000)  # torchvision's count, without its classifier.
FPN = sum(count_layer(width, 256) + count_layer(256, 256, 3) for width in (256, 512, 1024, 2048))
FPN_TRUNK = RESNET_101 + FPN + count_layer(256, 256, 3) + count_layer(256, 3 + 12)
TFA_HEAD = count_layer(1024, 21 + 80)
TFA = FPN_TRUNK + count_layer(256, 1024, 7) + count_layer(1024, 1024) + TFA_HEAD
MPSR = FPN_TRUNK + 2 * (count_layer(256, 1024, 8) + count_layer(1024, 1024)) + count_layer(1024, 21 + 4)
DISTILLATION = 6 * count_layer(256, 32 + 128, 3) + 5 * 2 * 256 + count_layer(512, 256)
CONTEXT_ATTENTION = 3 * (count_layer(256, 64) + count_layer(64, 1))
SUPPORT_STEM = 4 * 64 * 7**2
C4 = RESNET_101 + count_layer(1024, 1024, 3) + count_layer(1024, 15 + 60) + count_layer(2048, 21 + 80)
META_RCNN = 47_525_907


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("tfa", TFA),
        ("fsce", TFA + 1_180_800),
        ("retentive", TFA + TFA_HEAD + count_layer(256, 3)),
        ("fadi", TFA + count_layer(1024, 1024) + count_layer(1024, 4)),
        ("mpsr", MPSR),
        ("dcnet", MPSR + SUPPORT_STEM + DISTILLATION + CONTEXT_ATTENTION),
        ("defrcn", C4 + 4096),
        ("vfa", META_RCNN + 20_989_952),
        ("fsdetview", META_RCNN + 4_200_448 + 2048 * (21 + 80)),  # Both heads read 4,096 inputs.
    ],
)
def test_parameter_count_with_twenty_classes(method, expected):
    parts = resolve_settings(method, "paper").list_stages()[-1].parts
    with torch.device("meta"):
        assert sum(x.numel() for x in build_model(parts, class_count=20).parameters()) == expected


def test_tfa_has_a_linear_classifier_in_base_training_under_the_paper_recipe_only():
    def list_scales(recipe):
        return [
            stage.parts["head"]["cosine_scale"] for stage in resolve_settings("tfa", recipe).list_stages()
        ]

    assert (list_scales("paper"), list_scales("laptop")) == ([None, 20], [20, 20])


def test_backbone_gives_p2_to_p6_and_freezes_the_stem_and_first_stage():
    backbone = ResNetFPNP2(depth=14, width=4, channels=8)
    levels = backbone(Images.of([torch.zeros(3, 100, 250, dtype=torch.uint8)]))
    assert [x.shape[1:] for x in levels] == [(8, 128 // s, 256 // s) for s in (4, 8, 16, 32, 64)]
    assert torch.equal(levels[4], levels[3][..., ::2, ::2])
    trained = {name.split(".")[0] for name, x in backbone.named_parameters() if x.requires_grad}
    assert trained == {"layer2", "layer3", "layer4", "fpn"}


def test_boxes_are_pooled_from_the_levels_that_torchvision_selects():
    rng = torch.Generator().manual_seed(0)
    sides = torch.cat([torch.tensor([112.0, 224, 448]), 8 + 600 * torch.rand(40, generator=rng)])
    boxes = torch.stack([0 * sides, 0 * sides, sides, sides], dim=1)
    levels = [torch.full((1, 3, 640 // s, 640 // s), float(s)) for s in PYRAMID.strides]
    reference = MultiScaleRoIAlign(list("abcd"), 7, 2)
    expected = reference(dict(zip("abcd", levels, strict=False)), [boxes], [(640, 640)])
    torch.testing.assert_close(
        FullyConnectedStage(PYRAMID, hidden=4).pool_bins(levels, boxes[None], None, 7), expected
    )


def test_seven_bins_equal_roi_align_then_a_strided_fourth_stage():
    stage = ResNetStage(ResNetC4(depth=14, width=4), bins=7)
    maps = torch.randn(1, 64, 9, 9, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[10.0, 20, 90, 130], [40, 5, 120, 70]])
    pooled = stage([maps], boxes[None])[0]
    stage.layer4[0].stride = 2
    expected = stage.layer4(roi_align(maps, [boxes], 7, 1 / 16, aligned=True))
    assert expected.shape[2:] == (4, 4)
    torch.testing.assert_close(pooled, expected.mean(dim=(2, 3)), rtol=1e-4, atol=1e-5)


def test_candidates_are_selected_and_suppressed_within_each_level():
    first, second, third = [0.0, 0, 10, 10], [20.0, 0, 30, 10], [40.0, 0, 50, 10]
    anchors = torch.tensor([first, first, second, first, third])
    logits = F.pad(torch.tensor([5.0, 4, 3, 2, 1])[None, :, None], (0, 1))
    outputs = AnchorOutputs(anchors, logits, torch.zeros(1, 5, 4), level_counts=(3, 2))
    rpn = LevelwiseRPN(PYRAMID, width=4, candidates=2, proposals=4)
    assert rpn.propose_regions(outputs, EXTENTS, 4)[0].boxes.tolist() == [first, first, third]
    # Training takes twice the candidates.
    assert rpn.propose_regions(outputs, EXTENTS)[0].boxes.tolist() == [first, second, first, third]


def test_objectness_loss_is_the_binary_cross_entropy_of_one_logit():
    rpn = LevelwiseRPN(PYRAMID, width=4, anchor_strides=(8,), inside_only=False)
    torch.nn.init.constant_(rpn.objectness.bias, 1.5)
    levels = [torch.zeros(1, 3, 64 // s, 64 // s) for s in PYRAMID.strides]
    outputs = rpn(levels)
    assert outputs.level_counts == (768, 192, 48, 12, 3)
    empty = Target(torch.zeros(0, 4), torch.zeros(0, dtype=torch.long), torch.zeros(0, 4))
    loss = rpn.compute_losses(levels, outputs.anchors, Targets.stack([empty]), EXTENTS)["rpn_class"]
    torch.testing.assert_close(loss, F.binary_cross_entropy_with_logits(torch.tensor(1.5), torch.tensor(0.0)))


@pytest.mark.parametrize("rpn_type", [RPN, LevelwiseRPN])
def test_sampled_anchors_have_the_outputs_and_gradients_of_the_dense_convolution(rpn_type):
    torch.manual_seed(0)
    rpn = rpn_type(PYRAMID, width=4, anchor_strides=(4, 8))
    for parameter in rpn.parameters():
        torch.nn.init.normal_(parameter)
    levels = [torch.randn(2, 3, 64 // s, 128 // s, requires_grad=True) for s in PYRAMID.strides]
    dense = rpn(levels)
    indices = torch.stack([torch.randperm(len(dense.anchors)) for _ in range(2)])
    results = []
    for outputs in (
        rpn.score_samples(levels, indices),
        (gather_rows(dense.logits, indices), gather_rows(dense.deltas, indices)),
    ):
        loss = sum(x.square().mean() for x in outputs)
        results.append((*outputs, *torch.autograd.grad(loss, [*levels, *rpn.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_split_head_reads_one_half_for_each_output_and_folds_to_the_same_rows():
    head = RegionHead(8, 3, 0, split_inputs=True)
    vectors = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))
    logits, deltas = head(vectors)
    torch.testing.assert_close(logits, head.classifier(vectors[:, 4:]))
    torch.testing.assert_close(deltas.flatten(1), head.regressor(vectors[:, :4]))
    weight, bias = head.select_rows(torch.tensor([1]))
    torch.testing.assert_close(
        F.linear(vectors, weight[0], bias[0]), torch.cat([logits[:, [1, 3]], deltas[:, 1]], dim=1)
    )


def test_keep_regressor_reinitialises_only_the_classifier():
    head = RegionHead(512, 3, 0, shared_boxes=True, keep_regressor=True, classifier_std=0.001)
    torch.nn.init.ones_(head.classifier.weight)
    regressor = head.regressor.weight.clone()
    head.add_classes(5)
    assert torch.equal(head.regressor.weight, regressor)
    assert head.classifier.weight.square().mean().sqrt().item() == pytest.approx(0.001, rel=0.1)
