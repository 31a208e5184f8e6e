"""Closed forms and invariances of DeFRCN, FSCE, MPSR, Retentive R-CNN and FADI."""

import math
from dataclasses import replace

import pytest
import torch
from batch_cases import create_fixture
from method_cases import SMALL_BACKBONES
from torch.nn import functional as F
from torchvision.ops import roi_align

from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.training_step import TrainingStep
from fsodbench.errors import StudyError
from fsodbench.methods.config.keys import describe_stage
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.conformance import Fixture
from fsodbench.methods.contract import Batch, Memory
from fsodbench.methods.inference import encode_support
from fsodbench.methods.rcnn.calibration import calibrate_scores
from fsodbench.methods.rcnn.detector import RCNN
from fsodbench.methods.rcnn.region_loss import SampledRegions
from fsodbench.methods.rcnn.region_targets import RegionTargets
from fsodbench.methods.rcnn.sampling import Samples
from fsodbench.methods.state import get_model_state, restore_model
from fsodbench.methods.zoo.transfer.fadi import compute_margins, match_class_means
from fsodbench.methods.zoo.transfer.fsce import ProposalContrast, compute_contrastive_terms
from fsodbench.methods.zoo.transfer.mpsr import jitter_squares, resample_windows
from fsodbench.methods.zoo.transfer.retentive import compute_base_divergence

NOVEL_LABEL = 2  # Of the fixture's three classes.


def generate_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def build_case(method, recipe="tiny", **sections):
    """A fixture, its model of all classes, and its batch."""
    fixture = create_fixture(method, recipe, SMALL_BACKBONES.get(recipe), **sections)
    return fixture, fixture.build_model(), Batch(fixture.images, fixture.targets, fixture.support)


def list_trained_modules(model, stage, batch):
    """The modules whose tensors one step of `stage` changes."""
    before = {name: x.clone() for name, x in get_model_state(model).items()}
    TrainingStep(model, replace(stage, steps=1, warmup_steps=0), Runtime("cpu", "fp32"))(batch)
    changed = [name for name, x in get_model_state(model).items() if not torch.equal(x, before[name])]
    return {name.rpartition(".")[0] for name in changed}


def create_regions(labels, background_label=3):
    labels = torch.tensor([labels])
    is_positive = labels < background_label
    samples = Samples(labels, labels, is_positive, torch.ones_like(is_positive))
    return RegionTargets(None, labels, torch.zeros(*labels.shape, 4), None, samples)


@pytest.mark.parametrize(
    ("recipe", "methods"),
    [("paper", ["tfa", "fsce", "retentive", "fadi"]), ("laptop", ["fsce", "retentive", "fadi"])],
)
def test_methods_that_differ_only_in_finetuning_share_base_training(recipe, methods):
    first, *rest = (describe_stage(resolve_settings(name, recipe).list_stages()[0]) for name in methods)
    assert rest == [first] * len(rest)


@pytest.mark.parametrize(
    ("method", "recipe", "sections", "message"),
    [
        ("defrcn", "tiny", {"fusion": {"kind": "product"}}, "DeFRCN needs aggregator.kind and fusion.kind"),
        ("mpsr", "tiny", {"detector": {"source": "pixels"}}, "needs a trained backbone"),
        ("mpsr", "tiny", {"detector": {"scales": [[32, 3, 0]]}}, "RPN levels below 3"),
    ],
)
def test_unsupported_combination_is_rejected(method, recipe, sections, message):
    with pytest.raises(StudyError, match=message):
        build_case(method, recipe, **sections)


def test_defrcn_backbone_gradient_is_linear_in_the_scale_and_nothing_else_depends_on_it():
    def compute_gradients(scale):
        _, model, batch = build_case("defrcn", detector={"region_gradient_scale": scale})
        loss = sum(model.train().loss(batch).values())
        loss.backward()
        gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        return gradients | {"loss": loss.detach()}

    full, quarter = compute_gradients(1.0), compute_gradients(0.25)
    assert all(
        full[name].any() for name in ("rpn_affine.weight", "region_affine.bias", "backbone.smooth.0.bias")
    )
    expected = {name: x / 4 if name.startswith("backbone") else x for name, x in full.items()}
    torch.testing.assert_close(quarter, expected)


def test_defrcn_dropout_is_unbiased_and_reaches_only_the_classifier_in_finetuning():
    fixture, model, _ = build_case("defrcn", detector={"dropout": 0.8})
    vectors = generate_noise(1, 1, 1, model.regions.width).expand(2, 1, 4000, -1)
    (logits, deltas), (expected_logits, expected_deltas) = (
        model.run_head(vectors, torch.arange(2)),
        model.head(vectors),
    )
    assert torch.equal(deltas, expected_deltas)
    assert torch.equal(model.run_head(vectors)[0], expected_logits)
    # Dropping with probability p gives each term the variance p / (1 - p) of its square.
    variance = 4 * (model.head.classifier.weight * vectors[0, 0, 0]).square().sum(dim=1)
    torch.testing.assert_close(logits.var(dim=(0, 1, 2)), variance, rtol=0.1, atol=0)
    assert ((logits - expected_logits).mean(dim=(0, 1, 2)).abs() < 4 * (variance / 8000).sqrt()).all()
    assert ["dropout" in stage.parts["detector"] for stage in fixture.settings.list_stages()] == [False, True]


def test_calibration_blends_only_confident_novel_scores_with_the_cosine():
    memory = Memory(torch.tensor([7, 3]), state={"is_novel": torch.tensor([True, False])})
    prototypes = torch.tensor([[2.0, 0], [0, 1]])
    embeddings = torch.tensor([[3.0, 4], [3, 4], [3, 4], [-1, 0], [1, 0]])
    scores, labels = torch.tensor([0.8, 0.8, 0.04, 0.2, -torch.inf]), torch.tensor([7, 3, 7, 7, 7])
    calibrated = calibrate_scores(scores, labels, embeddings, prototypes, memory, 0.5)
    torch.testing.assert_close(calibrated, torch.tensor([0.7, 0.8, 0.04, 0, -torch.inf]))


@torch.no_grad()
@pytest.mark.parametrize("recipe", ["tiny", "paper"])
def test_calibration_preserves_boxes_labels_and_base_scores(recipe):
    fixture, model, _ = build_case("defrcn", recipe)
    calibrated = fixture.detect_objects(model)[0]
    model.rescorer, model.calibration_weight = None, 0.0
    plain = fixture.detect_objects(model)[0]

    def index_scores(boxes):
        rows = zip(boxes.labels.tolist(), boxes.boxes.tolist(), boxes.scores.tolist(), strict=True)
        return {(label, *box): score for label, box, score in rows}

    new, old = index_scores(calibrated), index_scores(plain)
    assert new.keys() == old.keys()
    assert {key[0] for key in old if new[key] != old[key]} == {NOVEL_LABEL}
    assert (calibrated.scores.diff() <= 0).all()


@torch.no_grad()
def test_calibration_prototype_is_the_mean_of_the_shots_imagenet_logits():
    fixture, model, _ = build_case("defrcn", "paper")
    network, shots = model.rescorer.network, fixture.support.take([NOVEL_LABEL])
    (maps,) = network.compute_maps(shots.crops)
    pooled = roi_align(maps.float(), list(shots.source_boxes[0, :, None]), 1, 1 / 32, aligned=True)
    expected = network.classifier(pooled.flatten(1)).mean(dim=0)
    assert expected.shape == (1000,)
    torch.testing.assert_close(
        encode_support(model, fixture.support).rescorer["prototypes"][NOVEL_LABEL], expected
    )


def test_contrastive_term_of_identical_vectors_and_of_a_unique_label():
    identical = compute_contrastive_terms(torch.eye(3)[[0] * 5], torch.zeros(5, dtype=torch.long), 0.2)
    torch.testing.assert_close(identical, torch.full((5,), 4 / 5 * math.log(4)))
    terms = compute_contrastive_terms(torch.eye(3)[[0, 0, 1, 2]], torch.tensor([0, 0, 1, -1]), 0.2)
    torch.testing.assert_close(terms[:3], torch.tensor([math.log(1 + math.exp(-5)) / 2] * 2 + [0.0]))


def test_contrastive_terms_are_invariant_to_permutation_and_rotation():
    embeddings, labels = F.normalize(generate_noise(9, 4), dim=1), torch.arange(9) % 3
    order, rotation = generate_noise(9).argsort(), torch.linalg.qr(generate_noise(4, 4)).Q
    torch.testing.assert_close(
        compute_contrastive_terms(embeddings[order] @ rotation, labels[order], 0.2),
        compute_contrastive_terms(embeddings, labels, 0.2)[order],
    )


@pytest.mark.parametrize(
    ("step", "iou", "factor"), [(0, 0.8, 0.5), (10, 0.8, 0.25), (25, 0.8, 0.125), (0, 0.6, 0)]
)
def test_contrastive_loss_is_grouped_halved_at_milestones_and_zero_below_min_iou(step, iou, factor):
    loss = ProposalContrast(4, 2, milestones=(10, 20), group_size=4)
    labels = torch.zeros(8, dtype=torch.long)
    regions = SampledRegions(
        torch.ones(8, 4), None, labels, torch.full((8,), iou), labels == 0, None, None, step
    )
    assert loss(regions)["contrastive"].item() == pytest.approx(factor * 3 / 4 * math.log(3), rel=1e-5)


@pytest.mark.parametrize(
    ("shots", "expected"),
    [
        (1, {"regions.fc2", "head"}),
        (10, {"backbone.fpn", "rpn", "regions.fc1", "regions.fc2", "head", "region_loss"}),
    ],
)
def test_fsce_finetunes_the_published_modules(shots, expected):
    settings = resolve_settings("fsce", "paper", SMALL_BACKBONES["paper"]).select_shots(shots)
    fixture = Fixture(settings)
    batch = Batch(fixture.images, fixture.targets, fixture.support)
    trained = list_trained_modules(fixture.build_model(), settings.finetune, batch)
    assert {next((x for x in expected if name.startswith(x)), name) for name in trained} == expected


def test_mpsr_adds_87_anchors_and_6_vectors_for_each_object():
    scales = resolve_settings("mpsr", "paper").parts["detector"]["scales"]
    fixture, model, _ = build_case("mpsr", "paper", detector={"scales": scales}, rpn={"anchor_strides": [8]})
    batch = Batch(fixture.images.take([0]), fixture.targets[:1], fixture.support)
    with torch.no_grad():
        anchor_logits, region_logits, labels = model.score_object_scales(batch, [])
    assert (anchor_logits.shape, region_logits.shape) == ((1, 87, 2), (1, 6, 4))
    assert labels.item() in fixture.targets[0].labels


def test_mpsr_positives_join_the_objectness_mean_and_add_a_tenth_of_their_cross_entropy():
    _, model, batch = build_case("mpsr", rpn={"samples": 32})
    query = model.backbone(batch.images)
    arguments = (batch, query, *model._encode_shots(batch.support))
    losses, plain = model.compute_losses(*arguments), RCNN.compute_losses(model, *arguments)
    anchor_logits, region_logits, labels = model.score_object_scales(batch, query)
    added = F.cross_entropy(
        anchor_logits.flatten(0, 1), torch.zeros(2 * 36, dtype=torch.long), reduction="sum"
    )
    expected = {
        "rpn_class": (2 * 32 * plain["rpn_class"] + added) / (2 * 32 + 2 * 36),
        "refinement": 0.1 * F.cross_entropy(region_logits.flatten(0, 1), labels.repeat_interleave(3)),
    }
    torch.testing.assert_close(losses, plain | expected)


def test_mpsr_windows_are_crops_of_a_square_of_eight_sevenths():
    boxes = torch.tensor([[10.0, 20, 24, 26]]).expand(2, 4)  # The square spans 9 to 25 and 15 to 31.
    windows = jitter_squares(boxes, torch.tensor([[0.0, 0], [1, 1]]))
    torch.testing.assert_close(windows, torch.tensor([[9.0, 15, 23, 29], [11, 17, 25, 31]]))
    maps = generate_noise(2, 3, 40, 50)
    expected = torch.stack([maps[0, :, 15:29, 9:23], maps[1, :, 17:31, 11:25].flip(2)])
    crops = resample_windows(maps, 2, 2 * windows, torch.tensor([False, True]), 14)
    torch.testing.assert_close(crops, expected, rtol=0, atol=1e-4)


def test_retentive_divergence_covers_only_base_classes():
    logits, base_logits = generate_noise(6, 5), generate_noise(6, 5, seed=1)
    is_base = torch.arange(5) < 3
    new, base = (torch.distributions.Categorical(logits=x[:, :3]) for x in (logits, base_logits))
    expected = torch.distributions.kl_divergence(new, base)
    torch.testing.assert_close(compute_base_divergence(logits, base_logits, is_base), expected)
    shifted = torch.where(is_base, logits + 2, base_logits)
    torch.testing.assert_close(compute_base_divergence(logits, shifted, is_base), torch.zeros(6))


def test_retentive_keeps_the_base_weights_and_trains_only_the_new_layers():
    fixture = create_fixture("retentive")
    base_stage, finetune_stage = resolve_settings("retentive", "tiny").list_stages()
    base = restore_model(base_stage.parts, 2, {}, seed=3, strict=False)
    model = restore_model(finetune_stage.parts, 2, get_model_state(base), strict=False)
    model.add_classes(fixture.support)
    batch = Batch(fixture.images, fixture.targets, fixture.support)
    trained = list_trained_modules(model, finetune_stage.schedule, batch)
    assert trained == {"rpn.objectness", "head.classifier", "head.regressor"}
    assert torch.equal(model.base_objectness.weight, base.rpn.objectness.weight)
    vectors = generate_noise(4, model.regions.width)
    torch.testing.assert_close(model.base_head(vectors)[0][:, [0, 1, 3]], base.head(vectors)[0])


@torch.no_grad()
def test_retentive_base_head_scores_gain_the_bonus_and_exclude_novel_classes():
    fixture, model, _ = build_case("retentive", detector={"score_threshold": 0.01})
    model.base_head.classifier.weight.zero_()
    model.base_head.classifier.bias.copy_(torch.tensor([0.6, 0.04, 5, 0.36]).log())
    vectors, proposals = generate_noise(1, 1, model.regions.width), torch.tensor([[[0.0, 0, 9, 9]]])
    memory = model.encode(fixture.support)
    scores = model.score_regions(vectors, proposals, torch.tensor([[True]]), memory).scores[0]
    torch.testing.assert_close(1.1 * scores[3:], torch.tensor([0.7, 0.04, -torch.inf]))
    new_scores = model.head(vectors)[0].softmax(dim=-1)[0, 0, :3]
    torch.testing.assert_close(1.1 * scores[:3], new_scores.where(new_scores > 0.01, -torch.inf))


@torch.no_grad()
def test_retentive_objectness_is_the_maximum_of_both_layers():
    fixture, model, _ = build_case("retentive")
    model.base_objectness.weight.copy_(-model.rpn.objectness.weight)
    model.base_objectness.bias.copy_(-model.rpn.objectness.bias)
    levels = model.backbone(fixture.images)
    margins = torch.sub(*model.rpn(levels).logits.unbind(dim=2))
    proposals = model.find_proposals(levels, fixture.images)
    expected = margins.abs().gather(1, proposals.labels)  # A proposal's label is its anchor's index.
    torch.testing.assert_close(proposals.scores[proposals.is_valid], expected[proposals.is_valid])


def test_fadi_margin_is_zero_for_one_hot_scores_and_constant_for_a_misranked_pair():
    logits = torch.tensor([[50.0, 0], [0, 1], [math.log(3), 0]], requires_grad=True)
    margins = compute_margins(logits, torch.zeros(3, dtype=torch.long))
    torch.testing.assert_close(margins, torch.tensor([0, 16.1181, math.log(2)]))
    (gradient,) = torch.autograd.grad(margins.sum(), logits)
    assert (gradient[1].any(), gradient[2].all()) == (False, True)


def test_fadi_margin_terms_are_weighted_by_set_and_shots_and_capped():
    _, model, _ = build_case("fadi", detector={"max_margin_loss": 0.2})
    regions = create_regions([0, NOVEL_LABEL, 3])
    logits = (F.one_hot(regions.labels) * math.log(5))[:, None].requires_grad_()  # Each difference is 1/2.
    losses = model.compute_margin_losses(logits, regions)
    mean = 3 * math.log(2) / 3  # The novel term, mean / 3 shots, exceeds the cap.
    expected = {"base_margin": mean / 9, "novel_margin": 0.2, "background_margin": 0.001 * mean}
    assert {name: x.item() for name, x in losses.items()} == pytest.approx(expected)
    assert not torch.autograd.grad(losses["novel_margin"], logits)[0].any()


def test_fadi_association_relabels_novel_regions_and_omits_their_base_class():
    pairs = [{"blue": "yellow"}, {"blue": "green"}]
    _, model, _ = build_case("fadi", detector={"phase": "association", "pairs": pairs})
    assert model.associations.tolist() == [0, 1, 1, 3]
    logits = generate_noise(4, 4)
    losses = model.compute_region_losses(
        None, logits[None, None], torch.ones(1, 1, 4, 1, 4), create_regions([0, 1, 2, 3])
    )
    expected = F.cross_entropy(logits[[0, 2, 3]][:, [0, 1, 3]], torch.arange(3))
    torch.testing.assert_close(losses, {"class": expected})


@pytest.mark.parametrize("base_label", [0, 1])
def test_fadi_associates_a_novel_class_with_the_base_class_of_the_nearest_shots(base_label):
    fixture = create_fixture("fadi")
    fixture.support = replace(fixture.support.take([0, 1, base_label]), labels=fixture.support.labels)
    assert fixture.build_model().associations.tolist() == [0, 1, base_label, 3]


def test_class_means_are_matched_one_to_one_unless_base_classes_are_too_few():
    novel = torch.tensor([[1.0, 0.5], [1, 0.1], [1, 0]])
    assert match_class_means(novel[:2], torch.eye(2)) == [1, 0]
    assert match_class_means(novel, torch.eye(2)) == [1, 0, 0]


@pytest.mark.parametrize(("index", "expected"), [(1, {"associated"}), (2, {"head.classifier", "regressor"})])
def test_each_fadi_stage_trains_only_its_layers(index, expected):
    fixture, model, batch = build_case("fadi")
    stage = fixture.settings.list_stages()[index]
    model.phase = stage.parts["detector"]["phase"]
    assert list_trained_modules(model, stage.schedule, batch) == expected


@torch.no_grad()
def test_fadi_associated_layer_feeds_only_novel_and_background_logits():
    fixture, model, _ = build_case("fadi")
    levels, boxes = model.backbone(fixture.images), torch.tensor([[[5.0, 5, 40, 30]]]).expand(2, 1, 4)
    logits, deltas = model.run_head(model.embed_regions(levels, boxes))
    model.associated.bias += 1
    new_logits, new_deltas = model.run_head(model.embed_regions(levels, boxes))
    assert (new_logits != logits).any(dim=(0, 1)).tolist() == [False, False, True, True]
    assert torch.equal(new_deltas, deltas)
