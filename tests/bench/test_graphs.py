"""CUDA graphs against eager execution, and the training loop by device. `benchmarks/gpu.py` runs these."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from batch_cases import DEVICES, REQUIRES_GPU, create_batch, create_fixture
from method_cases import SMALL_BACKBONES, list_trained_methods
from torchvision.ops import box_iou

from fsodbench.bench.engine.graphs import GraphCache
from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.threads import run_in_threads
from fsodbench.bench.engine.training_step import TrainingStep
from fsodbench.methods.conformance import precompute_maps
from fsodbench.methods.contract import Batch
from fsodbench.methods.ops.structures import move_tensors

CASES = [*((method, "tiny") for method in list_trained_methods("tiny")), ("ffa", "paper"), ("xqsa", "paper")]
GPU_CASES = [pytest.param(*case, marks=REQUIRES_GPU) for case in CASES]
CUDA = Runtime("cuda", "fp32")


def train_steps(model, stage, batches, runtime, *, uses_graphs):
    """Returns the trained copy of the model, its losses, and the number of replayed steps."""
    model = copy.deepcopy(model).to(runtime.device)
    step = TrainingStep(model, replace(stage, steps=len(batches)), runtime)
    graphs = GraphCache(step, model, "Training", is_enabled=uses_graphs)
    for batch in batches:
        graphs(move_tensors(batch, runtime.device))
    return model, step.history[:, 0].cpu(), graphs.replay_count


def compute_relative_error(actual, expected):
    actual, expected = (torch.cat([x.flatten() for x in tensors]) for tensors in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(("method", "recipe"), GPU_CASES)
def test_graphs_give_the_losses_gradients_and_updates_of_eager_steps(method, recipe, record_property):
    fixture = create_fixture(method, recipe, SMALL_BACKBONES.get(recipe))
    model = fixture.build_model()
    model.is_base_stage = True
    batches = [create_batch(fixture, model, seed) for seed in range(7)]
    # The schedule changes at every step. The rate is low, so that rounding cannot change the sampled regions.
    stage = replace(fixture.settings.base, lr=1e-5, warmup_steps=0, cosine=True)
    (replayed, graph_losses, replay_count), (eager, eager_losses, _) = (
        train_steps(model, stage, batches, CUDA, uses_graphs=uses_graphs) for uses_graphs in (True, False)
    )
    _, cpu_losses, _ = train_steps(model, stage, batches, Runtime("cpu", "fp32"), uses_graphs=False)
    gradients = [[x.grad for x in side.parameters() if x.grad is not None] for side in (replayed, eager)]
    initial = [x.detach().cuda() for x in model.parameters()]
    updates = [
        [x.detach() - start for x, start in zip(side.parameters(), initial, strict=True)]
        for side in (replayed, eager)
    ]
    errors = {
        "loss_error": compute_relative_error([graph_losses], [eager_losses]),
        "gradient_error": compute_relative_error(*gradients),
        "update_error": compute_relative_error(*updates),
        "cpu_loss_error": compute_relative_error([graph_losses], [cpu_losses]),
    }
    for name, error in errors.items():
        record_property(name, error)
    assert replay_count == 5
    assert errors["loss_error"] < 1e-4 and errors["gradient_error"] < 1e-3
    assert (
        errors["update_error"] < 0.05
    )  # Adam normalises the rounding errors of gradients that should be zero.
    assert errors["cpu_loss_error"] < 0.02


@pytest.mark.parametrize(("method", "recipe"), GPU_CASES)
def test_graphs_give_the_detections_of_eager_prediction(method, recipe):
    fixture = create_fixture(method, recipe, SMALL_BACKBONES.get(recipe))
    model = fixture.build_model()
    batches = [create_batch(fixture, model, seed).images for seed in range(5)]
    predictor = Predictor(copy.deepcopy(model), fixture.support, fixture.settings.query, Loader(None, CUDA))
    replayed = [predictor.detect(images) for images in batches]
    assert predictor.graphs.replay_count == 3
    for images, detections in zip(batches, replayed, strict=True):
        torch.testing.assert_close(vars(detections), vars(predictor.detect(images, CUDA.select_backend())))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["ffa", "xqsa", "proto_rcnn"])
def test_the_training_step_overfits_two_images(method, device, record_property):
    fixture = create_fixture(method)
    model = fixture.build_model(perturb=False)
    runtime = Runtime(device, "fp32" if device == "cpu" else "bf16")
    support = replace(fixture.support, crops=precompute_maps(model, fixture.support.crops))
    images = precompute_maps(model, fixture.images)
    batches = [
        Batch(
            images,
            [replace(target, seed=2 * step + index) for index, target in enumerate(fixture.targets)],
            support,
        )
        for step in range(150)
    ]
    model, losses, _ = train_steps(
        model, fixture.settings.finetune, batches, runtime, uses_graphs=runtime.uses_graphs
    )
    detections = Predictor(model, support, fixture.settings.query, Loader(None, runtime)).detect(images)
    record_property("first_loss", float(losses[0]))
    record_property("last_loss", float(losses[-1]))
    for boxes, target in zip(move_tensors(detections, "cpu"), fixture.targets, strict=True):
        ious = box_iou(target.boxes, boxes.boxes[:2]) * (target.labels[:, None] == boxes.labels[:2])
        assert ious.amax(dim=1).min() >= 0.5


class SyncingLoss(torch.nn.Linear):
    def loss(self, batch):
        return {"loss": sum(self(target.boxes).square().sum() for target in batch.targets)}


class CountingLoss(torch.nn.Linear):
    call_count = 0

    def loss(self, batch):
        self.call_count += 1
        return {"loss": self.call_count * self(batch.targets.boxes).square().sum()}


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        pytest.param(SyncingLoss, "makes the host wait", marks=REQUIRES_GPU),
        pytest.param(CountingLoss, "changes model.call_count", marks=REQUIRES_GPU),
    ],
)
def test_a_plugin_that_cannot_be_captured_runs_eagerly_and_logs_the_reason(model_type, reason, caplog):
    fixture = create_fixture("frw")
    builtin = fixture.build_model()
    batches = [create_batch(fixture, builtin, seed) for seed in range(6)]
    model = model_type(4, 2)
    (_, losses, replay_count), (_, expected, _) = (
        train_steps(model, fixture.settings.base, batches, CUDA, uses_graphs=uses_graphs)
        for uses_graphs in (True, False)
    )
    assert replay_count == 0
    assert caplog.text.count(reason) == 1
    torch.testing.assert_close(losses, expected)
    assert train_steps(builtin, fixture.settings.base, batches, CUDA, uses_graphs=True)[2] == 4


@pytest.mark.parametrize("device", DEVICES)
def test_concurrent_trainings_give_the_losses_of_sequential_ones(device):
    fixture = create_fixture("ffa")
    model = fixture.build_model()
    runtime = Runtime(device, "fp32")
    stage = replace(fixture.settings.base, lr=1e-5)
    batches = [create_batch(fixture, model, seed) for seed in range(12)]
    model.to(device)

    def train_seed(offset, progress=None):
        return train_steps(model, stage, batches[offset:][:8], runtime, uses_graphs=runtime.uses_graphs)[1]

    concurrent = run_in_threads([partial(train_seed, offset) for offset in range(4)], device)
    torch.testing.assert_close(concurrent, [train_seed(offset) for offset in range(4)], rtol=1e-3, atol=0)
