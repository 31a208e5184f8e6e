"""The contract, over every registered method and over every aggregator on both detectors."""

from dataclasses import replace

import pytest
import torch
from method_cases import SMALL_BACKBONES, isolate_registry, list_trained_methods
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fsodbench.errors import StudyError
from fsodbench.methods.aggregator import Aggregator
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.conformance import CHECKS, ConformanceError, Fixture, check_overfitting
from fsodbench.methods.contract import Batch
from fsodbench.methods.registry import Method, find_part, get_methods, list_parts, register, register_method

FAST_CHECKS = [check for check in CHECKS.values() if check is not check_overfitting]
TRAINED_METHODS = list_trained_methods("tiny")
REGISTERED_PAIRS = {(method.detector, method.aggregator) for method in get_methods().values()}
UNREGISTERED_PAIRS = [
    (detector, aggregator)
    for detector in ("rcnn", "fcos")
    for aggregator in list_parts("aggregator")
    if (detector, aggregator) not in REGISTERED_PAIRS
]


def resolve_combination(detector, aggregator, fusion):
    parts = {"detector": detector, "aggregator": aggregator, "fusion": fusion}
    return resolve_settings(
        "meta_rcnn", "tiny", variant={slot: {"kind": kind} for slot, kind in parts.items()}
    )


def has_duplicate_accumulation(loss):
    """Whether the backward pass of `loss` calls `index_put` with `accumulate=True` and a repeated index."""
    write_counts = []

    class IndexPutRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "index_put" in str(func) and args[3:4] == (True,):
                zeros = torch.zeros_like(args[0])
                write_counts.append(torch.ops.aten.index_put(zeros, args[1], torch.ones_like(args[2]), True))
            return func(*args, **kwargs or {})

    with IndexPutRecorder():
        loss.backward()
    return any((counts > 1).any() for counts in write_counts)


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize("method", TRAINED_METHODS)
def test_registered_method_passes_conformance_check(method, check):
    check(Fixture(resolve_settings(method, "tiny")))


@pytest.mark.parametrize("method", TRAINED_METHODS)
def test_backward_pass_accumulates_no_duplicate_indices(method):
    """On a CPU, `index_put` adds with several threads at once, which is exact only if no index repeats."""
    fixture = Fixture(resolve_settings(method, "tiny"))
    losses = fixture.build_model().train().loss(Batch(fixture.images, fixture.targets, fixture.support))
    assert not has_duplicate_accumulation(sum(losses.values()))


def test_duplicate_accumulation_is_detected_in_gradient_of_indexing():
    values = torch.ones(3, requires_grad=True)
    assert has_duplicate_accumulation(values[torch.tensor([0, 0, 1])].sum())
    assert not has_duplicate_accumulation(values[torch.tensor([0, 2, 1])].sum())


@pytest.mark.parametrize(("detector", "aggregator"), UNREGISTERED_PAIRS)
def test_aggregator_conforms_on_unregistered_detector(detector, aggregator):
    fusion = "none" if find_part("aggregator", aggregator).per_class else "nlf"
    fixture = Fixture(resolve_combination(detector, aggregator, fusion))
    for check in FAST_CHECKS:
        check(fixture)


@pytest.mark.parametrize("recipe", ["paper", "laptop", "demo"])
@pytest.mark.parametrize("method", ["ffa", "xqsa"])
def test_both_detectors_conform_in_every_recipe(method, recipe):
    settings = resolve_settings(
        method, recipe, SMALL_BACKBONES[recipe], {"detector": {"score_threshold": 0.0}}
    )
    fixture = Fixture(settings)
    for check in FAST_CHECKS:
        check(fixture)


def test_fcos_rejects_class_agnostic_aggregator_without_fusion():
    with pytest.raises(StudyError, match="cannot tell classes apart"):
        build_model(resolve_combination("fcos", "ffa", "none").parts, class_count=3)


class GateAggregator(Aggregator):
    """A conforming aggregator. Each subclass fails one check."""

    per_class = True

    def encode(self, support):
        return {"gates": self.compute_gates(support.levels[0].mean(dim=(3, 4)))}

    def compute_gates(self, shots):
        return shots.mean(dim=1).sigmoid()

    def forward(self, query, memory):
        return [x[:, None] * memory["gates"][..., None, None] for x in query]


class SupportIndependentGate(GateAggregator):
    def compute_gates(self, shots):
        return torch.ones_like(shots[:, 0])


class FirstShotGate(GateAggregator):
    def compute_gates(self, shots):
        return shots[:, 0].sigmoid()


class CrossClassGate(GateAggregator):
    def compute_gates(self, shots):
        return shots.mean(dim=1).softmax(dim=0)


class CrossImageGate(GateAggregator):
    def forward(self, query, memory):
        return super().forward([x - x.mean(dim=0) / 2 for x in query], memory)


class UnregisteredLayerGate(GateAggregator):
    def __init__(self, channels, levels, classes):
        super().__init__(channels, levels, classes)
        self.layers = [nn.Linear(channels, channels)]

    def compute_gates(self, shots):
        return super().compute_gates(self.layers[0](shots))


class NonFiniteGradientGate(GateAggregator):
    def compute_gates(self, shots):
        return super().compute_gates(shots) + (shots[:, 0] * 0).sqrt()


@pytest.mark.parametrize(
    ("aggregator", "expected_failures"),
    [
        (GateAggregator, []),
        (SupportIndependentGate, ["reads_its_supports"]),
        (FirstShotGate, ["ignores_shot_order"]),
        (CrossClassGate, ["encodes_classes_apart"]),
        (CrossImageGate, ["ignores_other_images"]),
        (UnregisteredLayerGate, ["survives_saving"]),
        (NonFiniteGradientGate, ["trains_without_objects"]),
    ],
)
def test_each_contract_violation_fails_exactly_one_check(aggregator, expected_failures):
    failures = []
    with isolate_registry():
        register("aggregator", "faulty")(aggregator)
        register_method(Method("faulty", detector="fcos", aggregator="faulty"))
        fixture = Fixture(resolve_settings("faulty", "tiny"))
        for check in FAST_CHECKS:
            try:
                check(fixture)
            except ConformanceError:
                failures += [name for name in CHECKS if CHECKS[name] is check]
    assert failures == expected_failures


def test_overfitting_check_fails_with_negligible_learning_rate(monkeypatch):
    monkeypatch.setattr("fsodbench.methods.conformance._OVERFIT_STEPS", 10)
    settings = resolve_settings("frw", "tiny")
    with pytest.raises(ConformanceError, match="not the true objects"):
        check_overfitting(Fixture(replace(settings, finetune=replace(settings.finetune, lr=1e-9))))
