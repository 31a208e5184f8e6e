"""MaskProto and FSOD-VFM: closed forms, invariances, static shapes, and pretrained models on scenes."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from batch_cases import REQUIRES_GPU
from scipy.optimize import minimize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from fsodbench.bench.engine.host_dependence import RejectHostSync
from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.planning.plan import plan_study
from fsodbench.errors import StudyError
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.conformance import Fixture, check_method, precompute_maps
from fsodbench.methods.contract import Images, Target
from fsodbench.methods.foundation import cues, pooling
from fsodbench.methods.foundation.candidates import Candidates
from fsodbench.methods.foundation.class_model import ClassModel, Regions, Shots
from fsodbench.methods.foundation.masks import Masks, segment_boxes
from fsodbench.methods.ops.structures import move_tensors
from fsodbench.methods.zoo.fsod_vfm import compute_diffusion_factors

METHODS = ["mask_proto", "fsod_vfm"]


@pytest.fixture(scope="module", params=METHODS)
def fitted(request):
    fixture = Fixture(resolve_settings(request.param, "tiny"))
    return fixture, fixture.build_model()


def create_noise_images(seed, widths=(64, 64)):
    rng = torch.Generator().manual_seed(seed)
    return Images.of([torch.randint(256, (3, 64, x), generator=rng, dtype=torch.uint8) for x in widths])


@pytest.mark.parametrize("method", METHODS)
def test_method_passes_every_conformance_check(method):
    assert set(check_method(method).values()) == {None}


def test_prediction_runs_on_the_meta_device_without_host_sync(fitted):
    fixture, model = fitted
    images, memory = move_tensors(
        (precompute_maps(model, fixture.images), model.encode(fixture.support)), "meta"
    )
    model = copy.deepcopy(model).to("meta")
    with torch.no_grad():
        model.detect(images, memory)
        with RejectHostSync():
            assert model.detect(images, memory).boxes.shape[::2] == (2, 4)


@torch.no_grad()
def test_a_trace_replayed_on_other_images_equals_eager_prediction(fitted):
    fixture, model = fitted
    memory = model.encode(fixture.support)
    first, second = (precompute_maps(model, x) for x in (fixture.images, create_noise_images(0)))

    def detect_maps(*maps):
        detections = model.detect(replace(first, map_batches=maps), memory)
        return detections.scores, detections.boxes * detections.is_valid[..., None]

    trace = make_fx(detect_maps)(*first.map_batches)
    torch.testing.assert_close(trace(*second.map_batches), detect_maps(*second.map_batches))
    assert not torch.equal(detect_maps(*first.map_batches)[0], detect_maps(*second.map_batches)[0])


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=REQUIRES_GPU)])
def test_replayed_graphs_give_the_scores_of_eager_prediction(fitted, device):
    fixture, model = fitted
    runtime = Runtime(device, "fp32")
    batches = [precompute_maps(model, create_noise_images(seed)) for seed in range(4)]
    predictor = Predictor(
        copy.deepcopy(model), fixture.support, fixture.settings.query, Loader(None, runtime)
    )
    replayed = [predictor.detect(images) for images in batches][-1]
    assert predictor.graphs.replay_count == 2
    torch.testing.assert_close(
        replayed.scores, predictor.detect(batches[-1], runtime.select_backend()).scores
    )


def test_images_of_different_sizes_are_detected_as_if_alone(fitted):
    fixture, model = fitted
    images = create_noise_images(1, (64, 40))
    (alone,) = fixture.detect_objects(model, Images.of([images.pixels[1]]))
    torch.testing.assert_close(vars(fixture.detect_objects(model, images)[1]), vars(alone))


def test_shot_images_without_objects_are_accepted(fitted):
    fixture, model = fitted
    model = copy.deepcopy(model)
    empty = Target(torch.zeros(0, 4), torch.zeros(0, dtype=torch.long), torch.tensor([[0.0, 0, 9, 9]]))
    examples = [(fixture.images.take([index]), target) for index, target in enumerate(fixture.targets)]
    with torch.no_grad():
        model.add_classes(fixture.support)
        model.fit_shots([*examples, (create_noise_images(2).take([0]), empty)])
    assert all(x.scores.isfinite().all() for x in fixture.detect_objects(model))


def test_another_kind_of_backbone_is_rejected():
    backbone = {"kind": "frozen", **resolve_settings("ffa", "tiny").parts["backbone"]}
    with pytest.raises(StudyError, match='kind = "foundation"'):
        build_model(resolve_settings("mask_proto", "tiny", variant={"backbone": backbone}).parts, 2)


def test_a_directory_is_rejected_as_a_hub_model(tmp_path):
    settings = resolve_settings("mask_proto", "tiny", variant={"backbone": {"segmenter": str(tmp_path)}})
    with pytest.raises(StudyError, match="segmenter must be a repository"):
        build_model(settings.parts, 2)


def test_runs_on_the_same_shots_share_their_jobs():
    study = {"recipe": "tiny", "shots": ["all"], "seeds": [0, 1], "methods": ["mask_proto", "ffa"]}
    runs = plan_study(
        study
        | {"dataset": {"name": "scenes", "novel": "all", "scenes": {"train_images": 30, "test_images": 2}}}
    ).runs
    for method, expected_count in (("mask_proto", 1), ("ffa", 2)):
        assert len({jobs.score.key for run, jobs in runs.items() if run.method == method}) == expected_count


def test_the_foundation_recipe_differs_from_laptop_only_in_its_model():
    for method in ("ffa", "proto_rcnn", "mask_proto"):
        laptop, foundation = (resolve_settings(method, recipe) for recipe in ("laptop", "foundation"))
        backbone = laptop.parts["backbone"] | {"model": "vit_base_patch14_dinov2.lvd142m"}
        assert foundation == replace(laptop, parts=laptop.parts | {"backbone": backbone})


def test_pooling_weights_equal_means_over_pixels():
    rng = torch.Generator().manual_seed(0)
    maps = torch.randn(4, 6, generator=rng)
    pixels = maps.repeat_interleave(12, dim=0).repeat_interleave(12, dim=1)  # 48 x 72
    box = torch.tensor([[5 / 72, 7 / 48, 41 / 72, 43 / 48]])
    bins = pooling.compute_bin_weights(box, (4, 6), 3) @ maps.flatten()
    torch.testing.assert_close(bins, F.avg_pool2d(pixels[None, 7:43, 5:41], 12).flatten(1))

    mask = torch.rand(1, 36, 36, generator=rng) > 0.5
    expected = F.avg_pool2d(F.pad(mask.float(), (5, 31, 7, 5)), 12).flatten(1)
    torch.testing.assert_close(pooling.compute_mask_coverage(mask, box, (4, 6)), expected)


def test_diffusion_converges_to_its_closed_form():
    rng = torch.Generator().manual_seed(0)
    masks = (torch.rand(9, 40, generator=rng) > 0.85).float()
    labels = torch.arange(9) % 2
    edges = (masks @ masks.T / masks.sum(dim=1, keepdim=True) * (labels[:, None] == labels)).tril(-1)
    limit = 0.7 * torch.linalg.solve(torch.eye(9) - 0.3 * edges, edges.amax(dim=1))
    factors = compute_diffusion_factors(pooling.compute_containment(masks), labels)
    torch.testing.assert_close(factors, (1 - limit).clamp(min=0).sqrt())


def test_diffusion_keeps_disjoint_masks_and_decays_identical_ones():
    labels = torch.zeros(4, dtype=torch.long)
    assert compute_diffusion_factors(torch.eye(4), labels).tolist() == [1.0] * 4
    factors = compute_diffusion_factors(torch.ones(4, 4), labels)
    assert factors.tolist() == pytest.approx([1, 0.5477, 0.3, 0], abs=1e-4)


def test_logistic_regression_equals_scipys_minimum():
    rng = np.random.default_rng(0)
    inputs, targets, weights, offsets = rng.normal(size=(50, 3)), *rng.random((3, 50))
    penalties = np.array([0.1, 1, 5])

    def compute_loss(coefficients):
        logits = inputs @ coefficients + offsets
        return weights @ (np.logaddexp(0, logits) - targets * logits) + penalties @ coefficients**2 / 2

    actual = cues.fit_logistic(*map(torch.tensor, (inputs, targets, weights, offsets, penalties)))
    np.testing.assert_allclose(actual, minimize(compute_loss, np.zeros(3)).x, atol=1e-4)


def test_adaptation_lowers_the_weight_of_a_misleading_cue_only():
    rng = torch.Generator().manual_seed(0)
    weights = cues.create_weights()
    column = list(cues.CUES).index("source_objectness")
    values = F.one_hot(torch.tensor(column), len(weights)) * torch.rand(400, 1, generator=rng)
    changes = cues.adapt_weights(weights, values, 1 - values[:, column], 200) - weights
    assert changes[column] < -weights[column] and changes.count_nonzero() == 1


def test_unlabelled_objects_are_not_fitted_as_background():
    rng = torch.Generator().manual_seed(0)

    def sample_vectors(axis, count):
        return F.normalize(torch.eye(16)[axis] + 0.1 * torch.randn(count, 16, generator=rng), dim=1)

    vectors, zeros = sample_vectors(0, 3), torch.zeros(3)
    shots = Shots(
        Regions(vectors, zeros, zeros, zeros, torch.zeros(3, 91)), zeros.long(), torch.zeros(3, 9, 16), zeros
    )
    model = ClassModel(1, 16)
    model.fit_classes(shots, torch.eye(16))
    unlabelled = torch.cat([sample_vectors(0, 40), sample_vectors(1, 60)])
    scores = []
    for background_fraction in (0.5, 1.0):
        model.fit_discriminants(shots, unlabelled, background_fraction)
        assert (vectors @ model.discriminants.T).mean() == pytest.approx(1)
        scores.append((unlabelled[:40] @ model.discriminants.T).min())
    assert scores[0] > 0.7 > scores[1]


def test_parts_and_groups_of_a_better_detection_are_penalised():
    model = Fixture(resolve_settings("mask_proto", "tiny")).build_model()
    model.class_model.box_corrections.zero_()
    # An object, a part of it, a group that holds it, and a separate object.
    boxes = torch.tensor([[2.0, 2, 4, 4], [2, 2, 3, 3], [2, 0, 6, 4], [7, 7, 8, 8]]) / 8
    coverage = pooling.compute_mask_coverage(torch.ones(4, 1, 1), boxes, (8, 8))
    is_true = torch.ones(4, dtype=torch.bool)
    candidates = Candidates(
        Masks(boxes, coverage, torch.ones(4), ~is_true), torch.arange(4), ~is_true, is_true
    )
    (found,) = model.select_detections(
        candidates, torch.tensor([[0.9], [0.8], [0.7], [0.6]]), torch.tensor([1])
    )
    assert found.scores.tolist() == pytest.approx(
        [0.9, 0.6, 0.8 * 0.7 * (1 - 0.7 / 4), 0.7 * (1 - 0.3 / 4) * 0.3]
    )
    torch.testing.assert_close(found.boxes, boxes[[0, 3, 1, 2]])


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_sam_recovers_a_discs_box_from_a_loose_prompt():
    model = build_model(resolve_settings("mask_proto", "laptop").parts, 1)
    model.backbone.trunk.load_pretrained()
    rows, columns = torch.meshgrid(torch.arange(480), torch.arange(640), indexing="ij")
    pixels = torch.where((rows - 150) ** 2 + (columns - 500) ** 2 < 40**2, 220, 60).expand(3, -1, -1)
    (outputs,) = model.backbone(Images.of([pixels.to(torch.uint8)]))
    extents = torch.tensor([640, 480] * 2)
    masks = segment_boxes(
        model.backbone.trunk.segmenter, outputs, torch.tensor([[448, 104, 545, 200]]) / extents
    )
    torch.testing.assert_close(masks.boxes * extents, torch.tensor([[460.0, 110, 540, 190]]), atol=3, rtol=0)
