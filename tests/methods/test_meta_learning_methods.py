"""Closed forms and invariances of VFA, FSDetView and DCNet."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from batch_cases import create_fixture
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.contract import Batch, SupportFeatures
from fsodbench.methods.rcnn.head import RegionHead
from fsodbench.methods.zoo.meta_learning.dcnet import ContextAwareStage, RelationDistillation
from fsodbench.methods.zoo.meta_learning.fsdetview import ConcatenatedFusion, RegionNorm
from fsodbench.methods.zoo.meta_learning.vfa import VariationalFusion, compute_gaussian_divergence

WIDTH = 8


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def test_vfa_divergence_is_that_of_a_gaussian_from_the_standard_normal():
    mean, log_variance = torch.randn(2, 3, WIDTH)
    expected = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).sum(dim=1)
    torch.testing.assert_close(compute_gaussian_divergence(mean, log_variance), expected)
    assert compute_gaussian_divergence(torch.zeros(WIDTH), torch.zeros(WIDTH)) == 0


def test_vfa_gates_are_noise_free_and_the_reconstruction_target_is_not_detached():
    fusion, vectors = VariationalFusion(WIDTH), torch.rand(3, 1, WIDTH, requires_grad=True)
    first, second = (fusion.encode_shots(vectors, torch.tensor([seed])) for seed in (1, 2))
    hidden = fusion.encoder(vectors[:, 0])
    expected = (fusion.mean(hidden) + fusion.log_variance(hidden).exp().sqrt()).sigmoid()
    torch.testing.assert_close([first.class_vectors, second.class_vectors], [expected, expected])
    assert not torch.equal(first.meta_vectors, second.meta_vectors)

    nn.init.zeros_(fusion.decoder[2].weight)  # Every reconstruction is then 1/2.
    loss = fusion.encode_shots(vectors, torch.tensor([1])).losses["reconstruction"]
    torch.testing.assert_close(torch.autograd.grad(loss, vectors)[0], 2 * (vectors - 0.5) / vectors.numel())


@torch.no_grad()
def test_vfa_prediction_encodes_the_mean_shot_and_its_deltas_ignore_supports():
    fixture = create_fixture("vfa")
    model = fixture.build_model()
    features = torch.randn(1, 5, model.regions.width)
    shots = model.regions.compute_shot_vectors(model.backbone.encode(fixture.support))
    gates = model.fusion.encode_shots(shots.mean(dim=1, keepdim=True), torch.tensor([0])).class_vectors
    model.fusion.decoder = None
    outputs = model.apply_heads(features, model.encode(fixture.support))[0]
    for label, gate in enumerate(gates):
        torch.testing.assert_close(
            outputs[:, label, :2], model.head.classifier(features[0] * gate)[:, [label, -1]]
        )
    torch.testing.assert_close(outputs[..., 2:].flatten(1), model.head.regressor(features[0]))


def test_vfa_rpn_losses_give_the_backbone_no_gradient():
    fixture = create_fixture("vfa")
    model = fixture.build_model().train()
    losses = model.loss(Batch(fixture.images, fixture.targets, fixture.support))
    (losses["rpn_class"] + losses["rpn_box"]).backward()
    assert model.rpn.conv.weight.grad.any()
    assert not any(x.grad.any() for x in model.backbone.parameters() if x.grad is not None)


def test_vfa_rejects_a_training_step_with_one_support():
    with pytest.raises(StudyError, match="needs two supports"):
        VariationalFusion(WIDTH).encode_shots(torch.rand(1, 1, WIDTH), torch.tensor([0]))


def test_fcos_rejects_a_fusion_that_changes_the_width():
    with pytest.raises(StudyError, match="ConcatenatedFusion changes the number of channels"):
        create_fixture("frw", fusion={"kind": "fsdetview"}).build_model()


def test_region_norm_equals_batch_norm_over_one_images_valid_regions():
    norm, reference = RegionNorm(WIDTH), nn.BatchNorm1d(WIDTH, affine=False)
    x = 2 + 3 * torch.randn(1, 1, 9, WIDTH)
    is_valid = torch.arange(9)[None] < 6
    torch.testing.assert_close(norm(x, is_valid)[0, 0, :6], reference(x[0, 0, :6]))
    torch.testing.assert_close(norm.eval()(x, is_valid)[0, 0], reference.eval()(x[0, 0]))


def test_fsdetview_difference_branch_ignores_the_class_in_training_only():
    fusion = ConcatenatedFusion(WIDTH)
    for layer in (fusion.product, fusion.difference):
        nn.init.normal_(layer.weight)
    features, vectors = torch.randn(2, 1, 6, WIDTH), torch.rand(2, 2, 1, WIDTH)

    def list_class_dependence():
        fused = fusion.fuse_samples(features, vectors, torch.ones(2, 6, dtype=torch.bool))
        assert torch.equal(fused[..., WIDTH:], features.expand(2, 2, 6, WIDTH))
        branches = fused[..., :WIDTH].chunk(2, dim=-1)
        return [not torch.allclose(x[:, 0], x[:, 1], atol=1e-4) for x in branches]

    assert list_class_dependence() == [True, False]
    fusion.eval()
    assert list_class_dependence() == [True, True]


@torch.no_grad()
def test_fsdetview_prediction_equals_its_equation_in_any_class_chunks(monkeypatch):
    fusion, head = ConcatenatedFusion(WIDTH).eval(), RegionHead(2 * WIDTH, 3, WIDTH)
    for x in (*fusion.parameters(), *head.parameters(), fusion.norm.running_mean):
        x.normal_()
    f, p = torch.randn(5, 1, WIDTH), torch.rand(3, WIDTH)
    branches = torch.cat([fusion.product(f * p), fusion.difference(f - p)], dim=2).flatten(0, 1)
    branches = F.batch_norm(branches, *fusion.norm.buffers(), *fusion.affine.parameters()).relu()
    logits, _ = head(torch.cat([branches.view(5, 3, WIDTH), f.expand(5, 3, WIDTH)], dim=2))
    monkeypatch.setattr("fsodbench.methods.fusion._count_chunk_classes", lambda _: 2)
    outputs = fusion.apply_folded_heads(f[:, 0], fusion.fold_heads(p, *head.select_rows(torch.arange(3))))
    torch.testing.assert_close(outputs[..., 0], logits.diagonal(dim1=1, dim2=2))
    torch.testing.assert_close(outputs[..., 1], logits[..., -1])


def create_support(ways=3, shots=2):
    levels = [torch.randn(ways, shots, WIDTH, side, side) for side in (8, 4)]
    return SupportFeatures(levels, (4, 8), torch.zeros(ways, shots, 4), torch.arange(ways))


def create_query():
    return [torch.randn(2, WIDTH, 2 * side, 3 * side) for side in (4, 2)]


def test_dcnet_output_ignores_the_order_of_classes():
    aggregator, query = RelationDistillation(WIDTH, 2, 3), create_query()
    memory = aggregator.encode(create_support())
    torch.testing.assert_close(
        aggregator(query, {name: x[[2, 0, 1]] for name, x in memory.items()}), aggregator(query, memory)
    )


def test_dcnet_reads_constant_support_values_unchanged_and_sums_over_classes():
    aggregator, maps = RelationDistillation(WIDTH, 2, 3, grid=4), torch.randn(2, WIDTH, 4, 4)
    memory, constants = aggregator.encode(create_support()), torch.randn(3, 1, WIDTH // 2)
    memory["values"] = constants.expand_as(memory["values"])
    own, attended = aggregator.distil_level(0, maps, memory).chunk(2, dim=1)
    torch.testing.assert_close(own, 3 * aggregator.query_encoders[0].value(maps))
    torch.testing.assert_close(attended, constants.sum(dim=0)[..., None, None].expand_as(attended))


def test_dcnet_identity_start_leaves_the_query_unchanged():
    aggregator, query = RelationDistillation(WIDTH, 2, 3, start="identity"), create_query()
    torch.testing.assert_close(
        [x[:, 0] for x in aggregator(query, aggregator.encode(create_support()))], query
    )


def test_dcnet_attention_is_recorded_on_the_query_grid_and_avoids_padding():
    aggregator, query = RelationDistillation(WIDTH, 2, 3, mask_padding=True), create_query()
    support = replace(create_support(), visible_boxes=torch.tensor([0.0, 0, 16, 32]).expand(3, 2, 4))
    with aggregator.tap.record_maps() as maps:
        aggregator(query, aggregator.encode(support))
    weights = maps["pairs", 1, 1]
    assert weights.shape == (2, 3, 4, 6, 4, 4)
    torch.testing.assert_close(weights[..., :2].sum(dim=(4, 5)), torch.ones(2, 3, 4, 6))


def test_context_aware_pooling_is_a_convex_combination_of_its_resolutions():
    stage = ContextAwareStage(SimpleNamespace(channels=WIDTH, strides=(4,)), bins=8, hidden=4)
    levels, boxes = [torch.randn(1, WIDTH, 24, 24)], torch.tensor([[[0.0, 0, 96, 96]]])
    expected = 0
    for layers, resolution, weight in zip(stage.attention, (4, 8, 12), (0.2, 0.3, 0.5), strict=True):
        nn.init.zeros_(layers[2].weight)
        nn.init.constant_(layers[2].bias, torch.tensor(weight).log() + 1)
        expected += weight * F.interpolate(F.adaptive_avg_pool2d(levels[0], resolution), 8, mode="bilinear")
    torch.testing.assert_close(stage.pool_bins(levels, boxes, None, 8), expected)
