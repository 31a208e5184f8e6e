"""The CPU backend's optimised operators against PyTorch's default operators in float64."""

import copy
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fsodbench.bench.engine.runtime import Runtime
from fsodbench.methods.backbones import caffe
from fsodbench.methods.backbones.resnet import ResNetC4
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.conformance import Fixture
from fsodbench.methods.contract import Images
from fsodbench.methods.inference import encode_support
from fsodbench.methods.ops import winograd
from fsodbench.methods.ops.backend import Backend, get_backend, use_backend
from fsodbench.methods.ops.structures import move_tensors
from fsodbench.methods.rcnn.layer4 import ResNetStage


@pytest.fixture(autouse=True)
def activate_cpu_inference():
    torch.manual_seed(0)
    with torch.no_grad(), Runtime("cpu", "fp32").activate():
        yield


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("shape", [(3, 7, 7), (1, 8, 8), (2, 9, 14), (1, 7, 11), (1, 1, 1)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_winograd_equals_direct_convolution(shape, layout):
    x = torch.randn(shape[0], 5, *shape[1:]).to(memory_format=layout)
    weight = (torch.randn(6, 5, 3, 3) / 7).to(memory_format=layout)
    assert_close(winograd.convolve_3x3(x, weight, F.linear), F.conv2d(x.double(), weight.double(), padding=1))


@pytest.mark.parametrize(
    ("shape", "stride"), [((20, 7, 7), 1), ((1, 61, 55), 2), ((1, 5, 3), 2), ((0, 7, 7), 1)]
)
def test_stage_matches_float64_and_preserves_its_input(shape, stride):
    stage = caffe.create_stage(64, 128, blocks=2, stride=stride)
    x = torch.randn(shape[0], 64, *shape[1:]).to(memory_format=torch.channels_last)
    original_input = x.clone()
    assert_close(stage(x), copy.deepcopy(stage).double()(x.double()))
    assert torch.equal(x, original_input)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize(
    "options", [{}, {"dropout_p": 0.0, "attn_mask": None}, {"is_causal": True}, {"scale": 0.1}]
)
def test_routed_attention_matches_float64(dtype, tolerance, options):
    inputs = torch.randn(2, 1030, 3, 2, 8).to(dtype).permute(2, 0, 3, 1, 4)
    with get_backend().route_operators(is_frozen=True):
        actual = F.scaled_dot_product_attention(*inputs, **options)
    assert_close(actual, F.scaled_dot_product_attention(*inputs.double(), **options), tolerance)


@pytest.mark.parametrize("bias", [True, False])
def test_frozen_linear_matches_float64_for_each_dtype_and_row_count(bias):
    layers = [nn.Linear(384, 768, bias).requires_grad_(False) for _ in range(2)]
    for rows, dtype, layer in product((40, 700), (torch.bfloat16, torch.float32), layers):
        x = torch.randn(2, rows, 384)
        is_bfloat16 = dtype == torch.bfloat16
        with (
            torch.autocast("cpu", torch.bfloat16, enabled=is_bfloat16),
            get_backend().route_operators(is_frozen=True),
        ):
            actual = layer(x)
        assert actual.dtype == dtype
        assert_close(actual, copy.deepcopy(layer).double()(x.double()), 0.02 if is_bfloat16 else 1e-5)


def test_weight_changes_apply_immediately_without_tensor_cache():
    block = caffe.Bottleneck(64, 128, 1)
    x = torch.randn(20, 64, 7, 7)
    block(x)
    block.conv2.weight.data.neg_()
    block.bn3.running_var.data.mul_(3)
    assert_close(block(x), copy.deepcopy(block).double()(x.double()))


def test_frozen_stage_gradient_equals_default_backend():
    stage = caffe.create_stage(64, 128, 2, 1).requires_grad_(False)
    x = torch.randn(20, 64, 7, 7, requires_grad=True)
    with torch.enable_grad():
        (actual,) = torch.autograd.grad(stage(x).sum(), x)
        with use_backend(Backend()):
            assert torch.equal(actual, *torch.autograd.grad(stage(x).sum(), x))


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: nn.Conv2d(128, 130, 3, padding=1),
        lambda: nn.Conv2d(128, 8, 1, bias=False),
        lambda: nn.Conv2d(128, 128, 3),
        lambda: nn.Conv2d(128, 128, 3, padding=1, groups=2),
        lambda: nn.Conv2d(128, 128, 3, padding=1, dilation=2),
        lambda: nn.Conv2d(128, 128, 3, padding=1, stride=2),
        lambda: nn.Conv2d(128, 128, (1, 3), padding=1),
        lambda: nn.Conv2d(128, 128, 2, padding=1),
        lambda: nn.Conv2d(128, 128, 3, padding="same"),
        lambda: nn.Linear(30, 100),
    ],
)
def test_routed_layer_matches_float64(create_layer):
    layer = create_layer()
    x = torch.randn(1, 128, 29, 30)
    with get_backend().route_operators():
        actual = layer(x)
    assert_close(actual, layer.double()(x.double()))


@pytest.mark.parametrize("right_shape", [(64, 300), (2, 64, 300), (64,)])
def test_routed_matmul_matches_float64(right_shape):
    a = torch.randn(2, 64, 500).mT
    b = torch.randn(right_shape) / 8
    with get_backend().route_operators():
        actual = a @ b
    assert_close(actual, a.double() @ b.double())


def test_convolution_commutes_with_pooling_for_out_of_bounds_boxes():
    stage = ResNetStage(ResNetC4(depth=14, width=4))
    for norm in (x for x in stage.modules() if isinstance(x, caffe.FrozenNorm)):
        norm.bias.normal_()
    maps = [torch.randn(1, 64, 10, 12)]
    corners = torch.rand(6, 2) * 300 - 100
    boxes = torch.cat([corners, corners + 90], dim=1)[None]
    # One region has fewer bins than the map has cells, so it is pooled first.
    expected = torch.cat([stage(maps, box) for box in boxes.split(1, dim=1)], dim=1)
    assert_close(stage(maps, boxes), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["meta_rcnn", "ffa", "drd"])
def test_bfloat16_top_score_is_close_to_float32(method, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device is available")
    settings = resolve_settings(
        method, "paper", variant={"backbone": {"depth": 14, "width": 8}, "rpn": {"width": 16}}
    )
    model = build_model(settings.parts, 3).to(device).eval()
    model.score_threshold = 0.0
    support = move_tensors(Fixture(settings).support.take_first_shots(), device)
    images = Images.of([torch.randint(256, (3, 96, 128), dtype=torch.uint8).to(device)])
    scores = []
    for runtime in (Runtime(device, "fp32"), Runtime(device, "bf16")):
        with runtime.activate():
            scores.append(model.detect(images, encode_support(model, support))[0].scores.max())
    assert_close(*scores, tolerance=0.01)
