"""Converted checkpoints against reference outputs of the authors' code, at the reference tolerances."""

import zlib
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from golden_cases import generate_image, generate_state_dict, read_keys, to_rgb_tensor
from torchvision.ops import box_iou

from fsodbench.bench.engine.graphs import WARMUP_CALLS
from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.data.sampling.splits import get_named_split
from fsodbench.methods.contract import Batch, BoxBatch, Images, Support, SupportFeatures, Target, Targets
from fsodbench.methods.io.checkpoints import NOVEL_QUERIES, convert_key
from fsodbench.methods.io.convert import convert
from fsodbench.methods.io.model_file import load_model
from fsodbench.methods.ops.padding import stack_rows
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.ops.structures import move_tensors
from fsodbench.methods.rcnn import sampling
from fsodbench.methods.rcnn.detector import collect_class_logits
from fsodbench.methods.state import freeze_modules
from fsodbench.types import ImageInfo, ImageSet, Objects

pytestmark = pytest.mark.golden
FEATURE_TOLERANCE = 2e-4
LOGIT_TOLERANCE = 1e-3
SCORE_TOLERANCE = 1e-4
BOX_TOLERANCE_PX = 0.02
LOSS_TOLERANCE = 1e-4
GRADIENT_RELATIVE_TOLERANCE = 5e-3
REFERENCE_LOSS_NAMES = {
    "class": "cls",
    "box": "bbox",
    "meta": "meta_cls",
    "rpn_class": "rpn_cls",
    "rpn_box": "rpn_bbox",
}


@dataclass
class GoldenCase:
    name: str
    arrays: dict
    keys: dict
    model_file: object
    runtime: Runtime

    def __getitem__(self, key):
        return torch.from_numpy(self.arrays[key])

    @property
    def model(self):
        return self.model_file.model

    def generate_image(self, name, size):
        return generate_image(name, *size, str(self.arrays["salt"]))

    def build_support(self, shots):
        """The supports with the indices `shots`, grouped by class, and those indices in the new order."""
        shots = shots[self["support_labels"][shots].argsort(stable=True)]
        crops = [self.generate_image(f"support{shot}", (224, 224)) for shot in shots.tolist()]
        assert [zlib.crc32(crop.tobytes()) for crop in crops] == self["support_crc32"][shots].tolist()
        ways = len(self.model_file.classes)
        boxes = self["support_boxes"][shots].float().view(ways, -1, 4)
        return Support(Images.of([to_rgb_tensor(crop) for crop in crops]), boxes, torch.arange(ways)), shots


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, device), id=f"{name}-{device}", marks=[pytest.mark.gpu] * (device == "cuda"))
        for device in ("cpu", "cuda")
        for name in ("fpd", "meta_rcnn")
    ],
)
def case(request, get_shared_path, tmp_path_factory):
    name, device = request.param
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device is available")
    arrays = dict(np.load(get_shared_path(f"golden/{name}.npz")))
    keys = read_keys(get_shared_path(f"golden/keys_{name}_voc.csv"))
    directory = tmp_path_factory.mktemp(name)
    checkpoint_path = directory / "reference.pth"
    model_path = directory / "converted.safetensors"
    meta = {"CLASSES": get_named_split("voc", "1").classes}
    torch.save({"state_dict": generate_state_dict(keys, str(arrays["salt"])), "meta": meta}, checkpoint_path)
    assert convert(checkpoint_path, model_path).unused == ()
    model_file = load_model(model_path)
    model_file.model.to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield GoldenCase(name, arrays, keys, model_file, Runtime(device, "fp32"))
    checkpoint_path.unlink()
    model_path.unlink()


def record_outputs(stack, outputs, **methods):
    """Append the return values of each (object, method name) to `outputs[name]` while `stack` is open."""
    for name, (owner, method) in methods.items():

        def record_call(*arguments, name=name, original=getattr(owner, method), **options):  # noqa: B008
            outputs[name].append(result := original(*arguments, **options))
            return result

        stack.enter_context(patch.object(owner, method, record_call))


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=0, atol=tolerance)


def assert_boxes_match(actual, expected, *, nms_iou, threshold=0.0):
    """Match rows of (box, score, label), and return the matched indices.

    A row may be unmatched only if it is within tolerance of a threshold, or is suppressed by such a row.
    """
    differences = (actual[:, None] - expected).abs()
    matches = (
        (differences[..., :4].amax(dim=2) <= BOX_TOLERANCE_PX)
        & (differences[..., 4] <= SCORE_TOLERANCE)
        & (differences[..., 5] == 0)
    )
    unmatched = torch.cat([actual[~matches.any(dim=1)], expected[~matches.any(dim=0)]])
    all_rows = torch.cat([actual, expected])
    ious = box_iou(unmatched[:, :4], all_rows[:, :4]) * (unmatched[:, 5:] == all_rows[:, 5])
    is_exempt = ((ious - nms_iou).abs() < 1e-3).any(dim=1) | (unmatched[:, 4] < threshold + SCORE_TOLERANCE)
    if len(actual) == len(expected):
        is_exempt |= unmatched[:, 4] < max(actual[:, 4].min(), expected[:, 4].min()) + SCORE_TOLERANCE
    for _ in unmatched:
        is_exempt |= (box_iou(unmatched[:, :4], unmatched[is_exempt, :4]) > nms_iou).any(dim=1)
    assert is_exempt.all(), unmatched[~is_exempt]
    assert len(unmatched) <= max(2, len(expected) // 20)
    return matches.nonzero().unbind(dim=1)


def assert_proposals_match(proposals, expected):
    """A proposal's score is a logit margin, whose sigmoid is the reference's object probability."""
    actual = torch.column_stack([proposals.boxes, proposals.scores.sigmoid()]).cpu()
    assert abs(len(actual) - len(expected)) <= 2
    assert (proposals.scores.diff() <= 0).all()
    rows = [torch.column_stack([x, torch.zeros(len(x))]) for x in (actual, expected)]
    return assert_boxes_match(*rows, nms_iou=0.7)


def assert_detections_match(case, detections, suffix, threshold):
    actual = torch.from_numpy(np.column_stack([detections.boxes, detections.score, detections.label])).float()
    expected = torch.column_stack([case[f"detections{suffix}"], case[f"detection_labels{suffix}"]])
    assert_boxes_match(actual, expected, nms_iou=0.3, threshold=threshold)
    assert (np.diff(detections.score) <= 0).all()


@pytest.fixture(scope="module")
def inference(case):
    """The model's intermediate outputs under `Predictor`, which serves both `predict` and `run`."""
    model = case.model
    outputs = defaultdict(list)
    size, original_size = (tuple(case.arrays[key].tolist()) for key in ("query_hw", "original_hw"))
    query = case.generate_image("query", size)
    assert zlib.crc32(query.tobytes()) == case.arrays["query_crc32"]
    support, shots = case.build_support(torch.arange(len(case["support_labels"])))
    loader = Loader(None, case.runtime)
    loader.iterate_images = lambda batches: iter([Images.of([to_rgb_tensor(query)], [original_size])])
    images = ImageSet(
        (), (ImageInfo(0, "query", width=original_size[1], height=original_size[0]),), Objects.of()
    )

    with ExitStack() as stack:
        record_outputs(
            stack,
            outputs,
            support=(model.backbone, "encode"),
            shot_vectors=(model.regions, "compute_shot_vectors"),
        )
        predictor = Predictor(model, support, case.model_file.settings.query, loader)
    with ExitStack() as stack:
        record_outputs(
            stack,
            outputs,
            **{x: (getattr(model, x), "forward") for x in ("backbone", "aggregator", "rpn", "regions")},
            **{x: (getattr(model.backbone, x), "forward") for x in ("layer1", "layer2")},
            stem=(model.backbone, "apply_stem"),
            proposals=(model.rpn, "propose_regions"),
            heads=(model, "apply_heads"),
        )
        detections = {"": predictor.predict(images)}
    with (
        patch.object(model, "score_threshold", 0.001),
        patch.object(model.regions, "forward", lambda *_: outputs["regions"][0]),  # The slowest part.
    ):
        detections["_low"] = predictor.predict(images)
    return SimpleNamespace(
        outputs=outputs, shots=shots, predictor=predictor, images=images, detections=detections
    )


def test_support_features_and_class_vectors_match_reference(case, inference):
    maps = torch.cat([features.levels[0] for features in inference.outputs["support"]]).flatten(0, 1)
    vectors = torch.cat(inference.outputs["shot_vectors"])
    assert_close(maps[:, ::64, ::2, ::2], case["support_feature"][inference.shots], FEATURE_TOLERANCE)
    assert_close(vectors.flatten(0, 1)[:, ::8], case["shot_vectors"][inference.shots], FEATURE_TOLERANCE)
    assert_close(vectors.mean(dim=1), case["class_vectors"], FEATURE_TOLERANCE)


def test_prototypes_match_reference(case, inference):
    memory = inference.predictor.memory
    if case.name == "meta_rcnn":
        assert memory.aggregator == {}
        return
    chunks = [case.model.aggregator.distil_shots(features) for features in inference.outputs["support"]]
    prototypes, logits = (torch.cat(x).flatten(0, 1) for x in zip(*chunks, strict=True))
    weights = case.model.aggregator.compute_compatibility(logits)
    assert_close(prototypes[..., ::8], case["shot_prototypes"][inference.shots], FEATURE_TOLERANCE)
    assert_close(weights, case["shot_weights"][inference.shots], FEATURE_TOLERANCE)
    assert_close(memory.aggregator["prototypes"], case["prototypes"], FEATURE_TOLERANCE)


def test_query_features_match_reference(case, inference):
    outputs = inference.outputs
    assert_close(outputs["stem"][0][0, ::8, ::4, ::4], case["stem"], FEATURE_TOLERANCE)
    assert_close(outputs["layer1"][0][0, ::32, ::4, ::4], case["layer1"], FEATURE_TOLERANCE)
    assert_close(outputs["layer2"][0][0, ::32, ::2, ::2], case["layer2"], FEATURE_TOLERANCE)
    assert_close(outputs["backbone"][0][0][0, ::8], case["backbone_feature"], FEATURE_TOLERANCE)
    assert_close(outputs["aggregator"][0][0][0, 0, ::8], case["rpn_input"], FEATURE_TOLERANCE)


def test_rpn_outputs_match_reference(case, inference):
    outputs = inference.outputs["rpn"][0]
    assert_close(outputs.logits[0], case["rpn_logits"].permute(1, 2, 0).reshape(-1, 2), LOGIT_TOLERANCE)
    assert_close(outputs.deltas[0], case["rpn_deltas"].permute(1, 2, 0).reshape(-1, 4), LOGIT_TOLERANCE)


def test_pooled_regions_match_reference(case, inference):
    maps = inference.outputs["aggregator"][0][0][:, 0]
    boxes = case["proposals"][None, ::30, :4].to(maps.device)
    assert_close(roi_align([maps], (16,), boxes, None, 14)[:, ::128], case["roi_aligned"], FEATURE_TOLERANCE)


def test_proposals_and_region_outputs_match_reference(case, inference):
    proposals = inference.outputs["proposals"][0]
    rows, reference_rows = assert_proposals_match(proposals[0], case["proposals"])
    vectors, outputs = (inference.outputs[x][0][proposals.is_valid].cpu()[rows] for x in ("regions", "heads"))
    logits = collect_class_logits(outputs)
    assert_close(vectors[:, ::16], case["roi_features"][reference_rows], LOGIT_TOLERANCE)
    assert_close(logits, case["class_logits"][reference_rows], LOGIT_TOLERANCE)
    assert_close(logits.softmax(dim=1), case["class_scores"][reference_rows], SCORE_TOLERANCE)
    assert_close(outputs[..., 2:].flatten(1), case["box_deltas"][reference_rows], LOGIT_TOLERANCE)


@pytest.mark.parametrize(("suffix", "threshold"), [("", 0.05), ("_low", 0.001)])
def test_detections_match_reference(case, inference, suffix, threshold):
    assert_detections_match(case, inference.detections[suffix], suffix, threshold)


@pytest.mark.gpu
def test_detections_of_replayed_graph_match_reference(case, request):
    if not case.runtime.uses_graphs:
        pytest.skip(f"CUDA graphs are not in use on device {case.runtime.device!r}")
    inference = request.getfixturevalue("inference")
    for _ in range(WARMUP_CALLS + 1):
        detections = inference.predictor.predict(inference.images)
    assert inference.predictor.graphs.replay_count > 0
    assert_detections_match(case, detections, "", 0.05)


def find_reference_samples(case, proposals, targets):
    """For the RPN and then the region stage: each query's positive and negative indices in the reference."""
    anchors = [[(labels == x).nonzero()[:, 0] for x in (1, 0)] for labels in case["train_anchor_labels"]]
    candidates = torch.cat([proposals.boxes, targets.boxes], dim=1)
    indices = (case["train_rois"][:, :, None] - candidates[:, None]).abs().amax(dim=3).argmin(dim=2)
    is_positive = case["train_roi_labels"] < len(case.model_file.classes)
    return [anchors, [[row[mask], row[~mask]] for row, mask in zip(indices, is_positive, strict=True)]]


@pytest.fixture(scope="module")
def training(case, inference):
    """A fine-tuning step with the reference's random samples. It modifies the model, after `inference`."""
    model = case.model
    device = case.runtime.device
    outputs = defaultdict(list)
    support, shots = case.build_support(case["train_support_index"])
    support = move_tensors(support, device)
    pairs = case["support_labels"][case["train_support_index"]][case["train_pairs"]].to(device)
    queries = range(len(pairs))
    images = Images.of(
        [to_rgb_tensor(case.generate_image(f"train{i}", case.arrays["query_hw"])).to(device) for i in queries]
    )
    targets = Targets.stack(
        [
            Target(case[f"train_gt_boxes_{i}"], case[f"train_gt_labels_{i}"], torch.zeros(0, 4))
            for i in queries
        ]
    )
    proposal_rows = [case[f"train_proposals_{i}"] for i in queries]
    scores = stack_rows([x[:, 4] for x in proposal_rows], 1, -torch.inf)
    proposals = BoxBatch(stack_rows([x[:, :4] for x in proposal_rows], 1), scores, torch.zeros(scores.shape))
    reference_samples = find_reference_samples(case, proposals, targets)
    sample_boxes = sampling.sample_boxes

    def sample_reference_boxes(assigned, count, positive_fraction, priorities):
        """Give the reference's samples the highest priorities, and check that exactly those are sampled."""
        expected = reference_samples.pop(0)
        priorities = priorities.clone()
        for image, groups in enumerate(expected):
            indices = torch.cat(groups).to(device)
            priorities[image, indices] = 2.0 + torch.arange(len(indices), 0, -1, device=device)
        samples = sample_boxes(assigned, count, positive_fraction, priorities)
        is_negative = samples.is_valid & ~samples.is_positive
        for image, (positives, negatives) in enumerate(expected):
            assert samples.indices[image, samples.is_positive[image]].tolist() == positives.tolist()
            assert samples.indices[image, is_negative[image]].tolist() == negatives.tolist()
        return samples

    # `inference` has already computed the frozen backbone's features of every support.
    rows = (shots[:, None] == inference.shots).nonzero()[:, 1]
    maps = torch.cat([x.levels[0] for x in inference.outputs["support"]]).flatten(0, 1)[rows, None]
    features = SupportFeatures([maps], (16,), support.boxes, support.labels)
    base_queries = None
    if case.name == "fpd":
        base_queries = model.aggregator.queries.detach()[: -len(case["train_novel_query_rows"])]
        model.aggregator.queries = torch.nn.Parameter(base_queries)
        with torch.no_grad():
            model.aggregator.add_classes(features)
    freeze_modules(model, case.model_file.settings.finetune.frozen + ("rpn",) * (case.name == "meta_rcnn"))

    with ExitStack() as stack:
        stack.enter_context(case.runtime.activate())
        stack.enter_context(patch.object(sampling, "sample_boxes", sample_reference_boxes))
        stack.enter_context(patch.object(sampling, "draw_pairs", return_value=pairs))
        stack.enter_context(patch.object(model.backbone, "encode", return_value=features))
        stack.enter_context(
            patch.object(model.rpn, "propose_regions", return_value=move_tensors(proposals, device))
        )
        record_outputs(
            stack,
            outputs,
            rpn=(model.rpn, "forward"),
            regions=(model, "sample_regions"),
            head=(model.head, "forward"),
            meta=(model.head.meta, "forward"),
        )
        losses = model.train().loss(Batch(images, move_tensors(targets, device), support))
    assert not reference_samples
    sum(losses.values()).backward()
    model.eval()
    return SimpleNamespace(outputs=outputs, losses=losses, extents=images.extents, base_queries=base_queries)


def test_novel_queries_copy_the_same_base_queries_as_reference(case, training):
    if case.name == "meta_rcnn":
        assert not list(case.model.aggregator.parameters())
        return
    base_queries = training.base_queries
    expected = base_queries.flatten(0, 1).cpu()[case["train_novel_query_rows"]]
    assert_close(case.model.aggregator.queries[len(base_queries) :], expected, 0)


def test_training_proposals_match_reference(case, training):
    limit = {"fpd": None, "meta_rcnn": 2000}[case.name]
    batch = case.model.rpn.propose_regions(training.outputs["rpn"][0], training.extents, limit)
    for index, proposals in enumerate(batch):
        assert_proposals_match(proposals, case[f"train_proposals_{index}"])


def test_training_targets_and_logits_match_reference(case, training):
    (regions,) = training.outputs["regions"]
    assert_close(regions.labels, case["train_roi_labels"], 0)
    assert_close(regions.deltas, case["train_roi_targets"], LOGIT_TOLERANCE)
    logits, deltas = training.outputs["head"][0]  # [B, pairs, R, ...]
    assert_close(logits, case["train_class_logits"], LOGIT_TOLERANCE)
    assert_close(deltas.flatten(3)[:, :, :32], case["train_box_deltas"], LOGIT_TOLERANCE)
    labels = case["support_labels"][case["train_support_index"]]
    assert_close(training.outputs["meta"][0][labels, 0], case["train_meta_logits"], LOGIT_TOLERANCE)


def test_losses_match_reference(case, training):
    expected = {name: case[f"train_loss_{key}"].item() for name, key in REFERENCE_LOSS_NAMES.items()}
    actual = {name: loss.item() for name, loss in training.losses.items()}
    assert actual == pytest.approx(expected, abs=LOSS_TOLERANCE)
    assert sum(actual.values()) == pytest.approx(case["train_loss"].item(), abs=LOSS_TOLERANCE)


def test_gradient_norms_match_reference(case, training):
    gradients = {name: x.grad for name, x in case.model.named_parameters() if x.requires_grad}
    if case.name == "fpd":
        queries = gradients["aggregator.queries"]
        base_count = len(training.base_queries)
        gradients |= {"aggregator.queries": queries[:base_count], NOVEL_QUERIES: queries[base_count:]}
    names, norms = (case.arrays[f"train_grad_{key}"].tolist() for key in ("names", "norms"))
    assert set(names) == {key for key, (_, kind) in case.keys.items() if kind == "trainable"}
    actual = {name: x.double().norm().item() for name, x in gradients.items()}
    expected = dict(zip(map(convert_key, names), norms, strict=True))
    assert actual == pytest.approx(expected, rel=GRADIENT_RELATIVE_TOLERANCE)
