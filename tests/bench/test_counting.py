"""Counting multiply-accumulates and peak tensor memory."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.profiling.cost import measure_detection_cost
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import FewShotDetector, Images, Memory, Support
from fsodbench.methods.ops.backend import get_backend
from fsodbench.standalone.measurement import count_macs, measure_peak_bytes

CPU = Runtime("cpu", "fp32")


class OperatorDetector(FewShotDetector):
    """A detector that only calls `operator`."""

    def __init__(self, operator):
        super().__init__()
        self.operator = operator
        self.rescorer = None

    def detect(self, images, memory):
        self.operator()
        return []


def count_profiled_macs(operator):
    """The MACs that profiling reports for `operator`, under the CPU's optimised backend."""
    query_size = resolve_settings("frw", "tiny").query
    predictor = Predictor(OperatorDetector(operator), Memory(torch.arange(1)), query_size, Loader(None, CPU))
    _, (count,) = measure_detection_cost(predictor, 0.0, [Images.of([torch.zeros(3, 32, 32)])], repeats=1)
    return count.macs


def test_winograd_convolution_is_counted_by_its_definition():
    x = torch.randn(1, 128, 28, 28)
    weight = torch.randn(130, 128, 3, 3)
    assert count_profiled_macs(lambda: get_backend().convolve(x, weight)) == 28 * 28 * 130 * 128 * 9


def test_fused_attention_is_counted():
    query = torch.randn(2, 3, 10, 8)
    keys = torch.randn(2, 3, 7, 8)
    count = count_macs(lambda: F.scaled_dot_product_attention(query, keys, keys))
    assert count.macs == count.fused_attention == 2 * (2 * 3 * 10 * 7 * 8)


def test_macs_are_attributed_to_parts_and_uncounted_operators_are_listed():
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 7))
    x = torch.randn(2, 3)
    count = count_macs(lambda: (model(x), model[0](x)), {"first": model[0], "unused": nn.Identity()})
    assert (count.macs, count.by_part) == (30 + 70 + 30, {"first": 60, "unused": 0})
    assert count.uncounted == ("tanh",)
    nested = count_macs(lambda: (model(x), model[2](torch.ones(2, 5))), {"all": model})
    assert nested.by_part == {"all": 100 + 70}


@pytest.mark.parametrize("detector", ["fcos", "rcnn"])
@torch.no_grad()
def test_class_independent_macs_are_not_repeated_for_each_chunk(detector, monkeypatch):
    split_classes = Memory.split_classes
    monkeypatch.setattr(Memory, "split_classes", lambda self, _: split_classes(self, 1))
    settings = resolve_settings("scalemix", "tiny", None, {"detector": {"kind": detector}})
    model = build_model(settings.parts, class_count=3).eval()
    images = Images.of([torch.zeros(3, 32, 32)])
    boxes = torch.tensor([0.0, 0, 32, 32]).expand(3, 1, 4)
    memory = model.encode(Support(images.take([0] * 3), boxes, torch.arange(3)))
    query = model.backbone(images)
    unchunked_macs = count_macs(lambda: model.aggregator(query, memory.aggregator)).macs
    chunked = count_macs(lambda: model.detect(images, memory), {"aggregator": model.aggregator})
    # One logit for each cell is still repeated.
    assert chunked.by_part["aggregator"] == pytest.approx(unchunked_macs, rel=0.001)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_peak_memory_tracks_tensor_lifetimes_and_prints_nothing(device, capfd):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    existing = torch.ones(2**16, device=device)

    def allocate_tensors():
        for _ in range(3):
            view = (existing + 1)[:5]  # Keeps the sum's storage allocated.
            (existing.mul_(1) * 2).relu_()
            del view

    assert measure_peak_bytes(allocate_tensors, device) == 2 * existing.nbytes
    assert capfd.readouterr() == ("", "")


def test_frozen_layer_with_packed_weights_is_measured():
    layer = nn.Linear(384, 768).requires_grad_(False)
    x = torch.randn(100, 384)

    def apply_layer():
        with get_backend().route_operators(is_frozen=True):
            return layer(x)

    with CPU.activate():
        assert measure_peak_bytes(apply_layer, "cpu") == 100 * 768 * 4
    assert count_profiled_macs(apply_layer) == 100 * 384 * 768
