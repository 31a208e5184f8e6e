"""CUDA graph requirements, checked without a GPU: static shapes, no host sync, no baked-in values."""

import copy
import importlib
from dataclasses import replace

import pytest
import torch
from batch_cases import create_batch, create_fixture
from method_cases import SMALL_BACKBONES, list_trained_methods
from torch.fx.experimental.proxy_tensor import make_fx

from fsodbench.bench.engine.host_dependence import CaptureError, RejectHostSync, snapshot_host_state
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.training_step import TrainingStep
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Batch, Images, Support, Targets
from fsodbench.methods.ops.backend import StaticBackend, use_backend
from fsodbench.methods.ops.random import draw_normal, draw_uniform
from fsodbench.methods.ops.structures import map_tensors, move_tensors

SLOW = pytest.mark.slow
TWO_STAGE_METHODS = ("tfa", "fsce", "retentive", "fadi", "mpsr", "dcnet", "defrcn", "vfa", "fsdetview")
CASES = [
    *(
        pytest.param((method, "tiny", None, {}), id=method, marks=SLOW if method == "fct" else ())
        for method in list_trained_methods("tiny")
    ),
    *(
        pytest.param((method, "paper", SMALL_BACKBONES["paper"], {}), id=f"{method}-paper")
        for method in ("ffa", "xqsa")
    ),
    *(
        pytest.param((method, "paper", SMALL_BACKBONES["paper"], {}), id=f"{method}-paper", marks=SLOW)
        for method in ("mpsr", "dcnet")
    ),
    *(
        pytest.param((method, "laptop", SMALL_BACKBONES["laptop"], {}), id=f"{method}-shared_towers")
        for method in ("frw", "xqsa")
    ),
    pytest.param(("fadi", "tiny", None, {"phase": "association"}), id="association", marks=SLOW),
    pytest.param(("frw", "tiny", None, {"window_cells": 6}), id="windows"),
    pytest.param(("proto_rcnn", "tiny", None, {"soft_nms": True, "size_prior": 1.0}), id="soft_nms"),
]


@pytest.fixture(params=CASES, scope="module")
def case(request):
    """A model, and two batches of the same shapes."""
    *names, detector = request.param
    fixture = create_fixture(*names, detector=detector)
    model = fixture.build_model()
    if names[:2] == ["frw", "laptop"]:  # XQSA's case has the default.
        model.head.ignore_above = 0.01
    model.is_base_stage = True  # Proto R-CNN then also updates its statistics and ignores regions.
    return fixture.settings, model, [create_batch(fixture, model, seed) for seed in (1, 6)]


@pytest.fixture
def create_meta_step(monkeypatch):
    # The fused optimisers have no meta kernels. The multi-tensor implementation has the same interface.
    adam = importlib.import_module("torch.optim.adam")
    monkeypatch.setattr(adam, "_fused_adam", adam._multi_tensor_adam)
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda parameter: None)
    monkeypatch.setattr(adam, "_get_capturable_supported_devices", lambda **_: ["meta"])
    runtime = Runtime("meta", "fp32")
    return lambda model, stage: TrainingStep(model, replace(stage, optimiser="adamw", steps=2), runtime)


def test_a_training_step_and_prediction_run_on_the_meta_device_without_host_sync(case, create_meta_step):
    settings, model, batches = case
    model = copy.deepcopy(model).to("meta")
    first, second = move_tensors(batches, "meta")
    step = create_meta_step(model, settings.base)
    step(first)  # Creates the constants.
    with RejectHostSync():
        step(second)
    assert any(parameter.grad is not None for parameter in model.parameters())
    with torch.no_grad(), use_backend(StaticBackend()):
        model.eval().detect(first.images, memory := model.encode(first.support))
        with RejectHostSync():
            assert model.detect(second.images, memory).boxes.shape[::2] == (2, 4)


def create_full_size_batch(settings, schedule, class_count):
    """On the meta device: the stage's batch of the largest queries, and one support of each class."""

    def create_images(count, height, width):
        extents = torch.empty(count, 2)
        return Images(
            extents, extents, torch.empty(count, 3, height, width, dtype=torch.uint8), is_padded=True
        )

    count, side = schedule.batch, settings.support.side_px
    with torch.device("meta"):
        labels, seeds = (torch.empty(shape, dtype=torch.long) for shape in ((count, 8), (count,)))
        return Batch(
            create_images(count, settings.query.short_side_px, settings.query.long_side_px),
            Targets(torch.empty(count, 8, 4), labels, torch.empty(count, 1, 4), seeds),
            Support(
                create_images(class_count, side, side),
                torch.empty(class_count, 1, 4),
                torch.arange(class_count),
            ),
        )


@SLOW
@pytest.mark.parametrize("method", [*TWO_STAGE_METHODS, "meta_frcnn", "fct", "meta_detr"])
def test_each_full_size_stage_and_prediction_run_on_the_meta_device(method, create_meta_step):
    settings = resolve_settings(method, "paper").select_shots(10)
    for stage in settings.list_stages():
        class_count = 15 if stage.data == "base" else 20
        with torch.device("meta"):
            model = build_model(stage.parts, class_count)
        batch = create_full_size_batch(settings, stage.schedule, class_count)
        step = create_meta_step(model, stage.schedule)
        step(batch)
        with RejectHostSync():
            step(batch)
        assert any(parameter.grad is not None for parameter in model.parameters())
    with torch.no_grad(), use_backend(StaticBackend()):
        model.eval().detect(batch.images, memory := model.encode(batch.support))
        with RejectHostSync():
            assert model.detect(batch.images, memory).boxes.shape == (stage.schedule.batch, 100, 4)


def compute_outputs(model, batch):
    """The losses, their gradients, and the detections."""
    losses = model.train().loss(batch)
    parameters = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(sum(losses.values()), parameters, materialize_grads=True)
    with torch.no_grad():
        detections = model.eval().detect(batch.images, model.encode(batch.support))
    return [
        *losses.values(),
        *gradients,
        detections.scores,
        detections.boxes * detections.is_valid[..., None],
    ]


def list_tensors(batch):
    map_tensors(batch, (tensors := []).append)
    return tensors


def test_a_trace_replayed_on_another_batch_equals_eager_execution(case):
    _, model, (first, second) = case
    model = copy.deepcopy(model)

    def run_traced(*tensors):
        iterator = iter(tensors)
        return compute_outputs(model, map_tensors(first, lambda _: next(iterator)))

    with use_backend(StaticBackend()):
        compute_outputs(model, first)
        trace = make_fx(run_traced)(*list_tensors(first))
    reference = copy.deepcopy(model)
    with torch.no_grad():
        replayed = trace(*list_tensors(second))
    # The default backend skips masked work, so this also compares the two backends.
    torch.testing.assert_close(replayed, compute_outputs(reference, second), rtol=1e-3, atol=1e-4)


def test_padding_rows_of_targets_change_no_loss(case):
    _, model, (batch, _) = case
    losses = [
        copy.deepcopy(model)
        .train()
        .loss(replace(batch, targets=Targets.stack(list(batch.targets), *capacities)))
        for capacities in ((1, 1), (9, 5))
    ]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.unique(),
        lambda x: x.cpu(),
        lambda x: x + torch.tensor([1.0, 2.0]).to(x.device),
    ],
)
def test_each_kind_of_host_sync_is_detected(operation):
    x = torch.ones(2, device="meta")
    with pytest.raises(CaptureError, match="makes the host wait"), RejectHostSync():
        operation(x)


def test_a_changed_python_attribute_or_rebound_buffer_is_detected():
    model = torch.nn.BatchNorm1d(2)
    model.call_count = 0
    before = snapshot_host_state(model)
    model(torch.randn(4, 2))
    assert snapshot_host_state(model) == before
    model.call_count += 1
    model.running_mean = model.running_mean + 1
    changed = {name for name, value in snapshot_host_state(model).items() if before[name] != value}
    assert changed == {"model.call_count", "model.running_mean"}


def test_random_draws_are_uniform_and_independent_across_seeds_and_purposes():
    from scipy import stats

    draws = torch.cat([draw_uniform(torch.arange(4), purpose, 20_000) for purpose in ("a", "b")])
    assert 0 < draws.min() <= draws.max() < 1
    assert stats.kstest(draws.flatten().numpy(), "uniform").pvalue > 0.001
    assert stats.kstest(draw_normal(torch.tensor([2**61]), "a", 20_000)[0].numpy(), "norm").pvalue > 0.001
    rows = torch.cat([draws[:, 1:], draws[:, :-1]])
    assert (torch.corrcoef(rows) - torch.eye(len(rows))).abs().max() < 0.03
    assert torch.equal(draw_uniform(torch.tensor([3]), "a", 50)[0], draws[3, :50])
