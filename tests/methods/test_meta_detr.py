"""Meta-DETR and its parts, against closed forms, exhaustive search and parameter counts."""

import math
import os
import subprocess
import sys
from itertools import permutations, product

import pytest
import torch
from batch_cases import DEVICES
from torchvision.ops import generalized_box_iou, sigmoid_focal_loss

from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.conformance import Fixture
from fsodbench.methods.contract import Target, Targets
from fsodbench.methods.detr.attention import DeformableAttention, Grid
from fsodbench.methods.detr.losses import SetTargets, compute_set_losses
from fsodbench.methods.detr.matching import match_queries
from fsodbench.methods.detr.transformer import NO_DROPOUT, DeformableTransformer, SeededDropout
from fsodbench.methods.zoo.conditioned.meta_detr import draw_slot_ways

# Triton reads TRITON_INTERPRET when it is imported, so this needs a process of its own.
INTERPRETED_KERNEL_CHECK = """
import torch
from fsodbench.methods.detr.matching import match_queries
from fsodbench.methods.detr.matching_kernel import launch_matching

torch.manual_seed(0)
for object_count, query_count in ((1, 1), (6, 6), (5, 7), (12, 300)):
    # Costs that all objects share make them compete for the same queries.
    costs = torch.randn(4, object_count, query_count) + 3 * torch.randn(4, 1, query_count)
    is_valid = torch.rand(4, object_count) < torch.tensor([[0], [0.5], [1], [1]])
    assert torch.equal(launch_matching(costs, is_valid), match_queries(costs, is_valid))
"""


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_paper_transformer_has_the_closed_form_parameter_count():
    with torch.device("meta"):
        model = build_model(resolve_settings("meta_detr", "paper").parts, 15)
    linear, norm = 257 * 256, 2 * 256
    encoder_layer = 257 * 8 * 4 * 3 + 2 * linear + 257 * 1024 + 1025 * 256 + 2 * norm
    decoder_layer = encoder_layer + 4 * linear + norm
    projection, reference, heads = 2049 * 256 + norm, 257 * 2, 256 * 5 + 1 + 2 * linear + 257 * 4
    expected = {
        "transformer": 6 * (encoder_layer + decoder_layer) + projection + reference + heads,
        "cam": 256 * 256 + 256 + 2 * 257 * 128 + 513 * 256,
    }
    assert {name: sum(x.numel() for x in getattr(model, name).parameters()) for name in expected} == expected


def test_deformable_attention_sums_bilinear_samples_and_reads_no_padding():
    attention = DeformableAttention(4, heads=2, points=3)
    for parameter in attention.parameters():
        parameter.normal_(std=1.0)
    grid = Grid.from_maps(torch.zeros(1, 4, 3, 5), torch.tensor([[30.0, 24]]), stride=8)  # 4 of 5 columns.
    query, cells, reference = torch.randn(4), torch.randn(3, 5, 4), torch.tensor([3.2, 1.4])
    values = attention.to_value(cells).view(3, 5, 2, 2)
    offsets, weights = (
        0.1 * attention.offsets(query).view(2, 3, 2),
        attention.weights(query).view(2, 3).softmax(1),
    )
    expected = torch.zeros(2, 2)
    for head, point, row, column in product(range(2), range(3), range(3), range(4)):
        distances = reference + offsets[head, point] - torch.tensor([column + 0.5, row + 0.5])
        expected[head] += (
            weights[head, point] * (1 - distances.abs()).clamp(min=0).prod() * values[row, column, head]
        )
    actual = attention(query.view(1, 1, 4), reference.view(1, 1, 2), cells.view(1, 15, 4), grid)
    torch.testing.assert_close(actual.flatten(), attention.to_output(expected.flatten()))


def test_padding_cells_change_no_prediction():
    transformer = DeformableTransformer(8, width=8, hidden=8, encoder_layers=2, decoder_layers=2, queries=5)
    cells = torch.randn(1, 4, 6, 8)
    outputs = [
        transformer(
            x.flatten(1, 2), Grid.from_maps(x.movedim(3, 1), torch.tensor([[32.0, 24]]), 8), NO_DROPOUT
        )
        for x in (cells, cells[:, :3, :4])
    ]
    torch.testing.assert_close(*outputs)


def test_dropout_keeps_the_mean_and_depends_only_on_seed_and_call():
    x = torch.ones(2, 20_000)
    dropout = SeededDropout(0.1, torch.tensor([3, 4]))
    first, second = dropout(x), dropout(x)
    assert ((first == 0).float().mean().item(), first.mean().item()) == pytest.approx((0.1, 1), abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.01, abs=0.003)
    assert torch.equal(SeededDropout(0.1, torch.tensor([4]))(x[:1]), first[1:])


@pytest.mark.parametrize("device", DEVICES)
def test_matching_equals_exhaustive_search(device):
    costs = torch.randn(6, 4, 5) + 2 * torch.randn(6, 1, 5)
    is_valid = torch.rand(6, 4) < torch.linspace(0, 1, 6)[:, None]
    matches = match_queries(costs.to(device), is_valid.to(device)).cpu()
    for problem_costs, is_object, actual in zip(costs, is_valid, matches, strict=True):
        objects = is_object.nonzero()[:, 0].tolist()
        best = min(permutations(range(5), len(objects)), key=lambda x: problem_costs[objects, list(x)].sum())
        assert actual.tolist() == [dict(zip(best, objects, strict=True)).get(query, -1) for query in range(5)]


@pytest.mark.parametrize("device", DEVICES)
def test_matching_accepts_nan_costs_and_more_objects_than_queries(device):
    is_valid = torch.tensor([[False, True, True, True]], device=device)
    assert sorted(match_queries(torch.full((1, 4, 2), torch.nan, device=device), is_valid)[0].tolist()) == [
        1,
        2,
    ]


@pytest.mark.slow
def test_interpreted_triton_kernel_equals_scipy():
    pytest.importorskip("triton")
    command = [sys.executable, "-c", INTERPRETED_KERNEL_CHECK]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True, timeout=600)


def test_set_losses_equal_torchvision_losses_and_skip_ignored_regions():
    # Query 1 is near the object. Query 2 is on the ignored region, and on an object without a slot.
    boxes = torch.tensor([[0.8, 0.2, 0.1, 0.1], [0.3, 0.3, 0.2, 0.3], [0.7, 0.7, 0.2, 0.2]])
    corners = torch.tensor([[[0.6, 0.6, 0.8, 0.8], [0.2, 0.2, 0.4, 0.4]]])
    logits = torch.randn(3, 2)
    targets = SetTargets(corners, torch.tensor([[-1, 1]]), corners[:, :1])
    losses = compute_set_losses(logits.expand(2, 1, 3, 2), boxes.expand(2, 1, 3, 4), targets)
    giou = generalized_box_iou(torch.tensor([[0.2, 0.15, 0.4, 0.45]]), corners[0, 1:]).item()
    focal = sigmoid_focal_loss(logits[:2], torch.tensor([[0.0, 0], [0, 1]]), reduction="sum").item()
    per_layer = {"class": 2 * focal, "box": 5 * 0.1, "giou": 2 * (1 - giou)}
    assert {name: x.item() / 2 for name, x in losses.items()} == pytest.approx(per_layer, rel=1e-4)


def test_correlation_adds_the_task_encoding_of_the_matched_slot():
    model = build_model(resolve_settings("meta_detr", "tiny").parts, 2)
    cam, cells, prototypes = model.cam, torch.randn(4, 32), torch.randn(3, 32)
    keys = torch.cat([cam.match(prototypes), cam.background_key])
    weights = (cam.match(cells) @ keys.T / math.sqrt(32)).softmax(dim=1)[:, :3]
    filters = weights @ prototypes.sigmoid()
    codes = torch.tensor(
        [
            [f(slot / 10_000 ** (i / 32)) for i in range(0, 32, 2) for f in (math.sin, math.cos)]
            for slot in range(3)
        ]
    )
    branches = [cam.product(filters * cells).relu(), cam.difference(cells - filters).relu(), cells]
    expected = cam.output(torch.cat(branches, dim=1)) + weights @ codes
    torch.testing.assert_close(model.correlate_cells(cells[None], prototypes[None])[0], expected)


def test_every_second_pass_has_a_present_class_in_a_uniformly_random_slot():
    box = torch.tensor([[0.0, 0, 8, 8]])
    targets = Targets.stack([Target(box, torch.tensor([12]), box[:0], seed) for seed in range(1000)])
    ways = draw_slot_ways(targets, torch.arange(10, 30), pass_count=2, slot_count=5)
    assert (ways.sort(dim=2).values.diff(dim=2) > 0).all()
    assert (ways[:, 0] == 2).any(dim=1).all()
    assert (ways == 2).float().mean(dim=0).flatten().tolist() == pytest.approx(
        [0.2] * 5 + [0.05] * 5, abs=0.04
    )


def test_last_pass_is_filled_with_earlier_classes_and_detects_only_new_ones():
    fixture = Fixture(resolve_settings("meta_detr", "tiny"))  # Two slots, for three classes.
    model = fixture.build_model()
    together = fixture.detect_objects(model)[0]
    assert together.labels.bincount().tolist() == [model.transformer.queries] * 3
    for label, ways in ((1, [0, 1]), (2, [1, 2])):
        one_pass = fixture.detect_objects(model, support=fixture.support.take(ways))[0]
        torch.testing.assert_close(
            together.scores[together.labels == label], one_pass.scores[one_pass.labels == label]
        )
