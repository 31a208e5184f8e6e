"""`fsodbench export`: the ONNX graph gives PyTorch's detections."""

import json

import numpy as np
import onnx
import pytest
import torch
from checkout import ROOT
from onnx.reference import ReferenceEvaluator
from onnx_runtime import collect_detections, get_onnx_runtime_python, run_onnx_runtime
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from small_datasets import make_image

import fsodbench
from fsodbench.data.imaging.images import load_image
from fsodbench.errors import UserError
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Boxes, FewShotDetector, Images, Memory, Support
from fsodbench.methods.io.model_file import SavedModel, save_model
from fsodbench.methods.io.onnx_file import encode_onnx_model

CLASSES = ("=red", "NA")
SHARED_HEAD = {
    "kind": "shared_towers",
    "width": 32,
    "kernels": [3],
    "groups": 8,
    "vote_iou": 0.6,
    "refined_samples": 8,
}


def write_untrained_model(path, method, noise_std=0.05, **variant):
    settings = resolve_settings(method, "tiny", variant=variant).prepare_inference()
    model = build_model(settings.parts, len(CLASSES))
    model.max_detections = 5
    # Initial heads give nearly equal scores, whose order would depend on rounding.
    generator = torch.Generator().manual_seed(0)
    for parameter in filter(lambda x: x.requires_grad, model.parameters()):
        parameter.data += noise_std * torch.randn(parameter.shape, generator=generator)
    crops = Images.of(
        [torch.tensor(np.array(make_image(seed, (64, 64)))).permute(2, 0, 1) for seed in range(2)]
    )
    support = Support(
        crops, torch.tensor([8.0, 8, 56, 56]).repeat(2, 1, 1), torch.arange(2), class_names=CLASSES
    )
    save_model(
        path, SavedModel(model, settings, CLASSES, support, {"threshold": 0.25, "image_size_px": (150, 100)})
    )
    return path


def assert_scores_are_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    np.testing.assert_allclose(actual, expected, rtol=0.01)  # The stricter bound for scores under 0.2.


def assert_matches_pytorch(model_path, images, outputs):
    expected = fsodbench.load_detector(model_path, precision="fp32").predict(images, tile_px=0).detections
    actual = collect_detections(outputs)
    assert len(expected) and actual.image.tolist() == expected.image.tolist()
    assert_scores_are_close(actual.score, expected.score)
    # Rounding may swap detections whose scores are nearly equal.
    rows = [np.column_stack([1000 * x.image, x.label, x.boxes]) for x in (expected, actual)]
    actual = actual[linear_sum_assignment(cdist(*rows))[1]]
    assert actual.label.tolist() == expected.label.tolist()
    assert_scores_are_close(actual.score, expected.score)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)


def test_exported_graph_matches_pytorch_in_the_reference_evaluator(tmp_path, run_cli):
    model_path = write_untrained_model(tmp_path / "model", "proto_rcnn", detector={"soft_nms": True})
    status, output, message = run_cli("export", model_path, "-o", tmp_path / "model.onnx")
    assert status == 0 and "96 x 64" in output, message
    graph = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert (metadata["classes"], metadata["threshold"]) == (list(CLASSES), 0.25)
    assert {node.domain for node in graph.graph.node} == {""}
    assert str(ROOT).encode() not in graph.SerializeToString()

    image = np.array(make_image(size=(150, 100)))
    assert_matches_pytorch(model_path, [image], [ReferenceEvaluator(graph).run(None, {"image": image})])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "model.pt"], "must end in .onnx or .safetensors"),
        (["-o", "copy.safetensors"], "is a model file already"),
        (["-o", "other.onnx"], "is not unmodified fsodbench output"),
        (["-o", "new.onnx", "--size", "640"], "such as 1920x1080"),
        (["-o", "new.onnx", "--size", "0x5"], "positive width and height"),
        (["-o", "new.onnx", "--seed", "0"], "`seed` selects a study's model"),
    ],
)
def test_invalid_export_is_reported_and_replaces_nothing(
    options, message, tmp_path, home, run_cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.onnx").write_bytes(b"another tool's graph")
    model_path = write_untrained_model(home / "model", "proto_rcnn")
    status, _, actual = run_cli("export", model_path, *options)
    assert status == 2 and message in actual
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"another tool's graph"]


def test_export_names_the_existing_model_file_that_it_keeps(tmp_path):
    model_path = write_untrained_model(tmp_path / "model.safetensors", "proto_rcnn")
    with pytest.raises(UserError, match=r"model\.safetensors exists; .*--overwrite"):
        fsodbench.export_model("demo", model_path)


@pytest.mark.parametrize(
    "count_boxes",
    [lambda images: 1 if images.pixel_batch.mean() > 100 else 2, lambda images: len(images.load_originals())],
    ids=["tensor values", "original pixels"],
)
def test_detector_that_reads_on_the_host_is_rejected(count_boxes):
    class HostDependentDetector(FewShotDetector):
        rescorer = None

        def detect(self, images, memory):
            box_count = count_boxes(images)
            return [Boxes(torch.ones(box_count, 4), torch.ones(box_count), memory.labels.repeat(box_count))]

    with pytest.raises(UserError, match="HostDependentDetector cannot be exported"):
        encode_onnx_model(HostDependentDetector(), Memory(torch.arange(1)), (32, 32), {}, antialias=False)


def test_products_with_a_vector_are_exported_as_matrix_products():
    """ONNX Runtime's MatmulTransposeFusion gives wrong values for a one-dimensional operand."""

    class VectorProductDetector(FewShotDetector):
        rescorer = None

        def detect(self, images, memory):
            rows, vector = images.pixel_batch[0, 0].float().T, images.pixel_batch[0, 1, 0].float()
            scores = rows @ vector + vector @ rows + rows.mv(vector) + vector @ vector
            return [Boxes(torch.ones(4, 4), scores, memory.labels.repeat(4))]

    detector, memory = VectorProductDetector(), Memory(torch.arange(1))
    content = encode_onnx_model(detector, memory, (4, 4), {}, antialias=False)
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(content))
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.value_info}
    assert {ranks[name] for node in model.graph.node if node.op_type == "MatMul" for name in node.input} == {
        2
    }
    image = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    (expected,) = detector.detect(Images.of([torch.tensor(image).permute(2, 0, 1)]), memory)
    assert ReferenceEvaluator(model).run(["scores"], {"image": image})[0].tolist() == expected.scores.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "variant"),
    [
        *((method, {}) for method in ("proto_rcnn", "mask_proto", "ffa", "drd", "defrcn", "dana", "xqsa")),
        # With less noise, its softmax gives both classes nearly the same score.
        pytest.param("xqsa", {"head": SHARED_HEAD, "noise_std": 0.2}, id="shared_towers"),
    ],
)
def test_onnx_runtime_matches_pytorch_at_any_resolution(method, variant, tmp_path):
    get_onnx_runtime_python()
    model_path = write_untrained_model(tmp_path / "model", method, **variant)
    exported = fsodbench.export_model(model_path, tmp_path / "model.onnx")
    images = [np.array(make_image(size=size)) for size in [(150, 100), (600, 400), (60, 40), (50, 120)]]
    *outputs, (portrait_boxes, _, _) = run_onnx_runtime(exported.path, images)
    assert_matches_pytorch(model_path, images[:-1], outputs)
    assert (
        len(portrait_boxes) and (portrait_boxes >= 0).all() and (portrait_boxes <= [50.01, 120.01] * 2).all()
    )


@pytest.mark.slow
def test_onnx_runtime_is_within_half_a_point_of_pytorch_on_bccd(get_shared_path, tmp_path):
    get_onnx_runtime_python()
    data = get_shared_path("data/bccd/BCCD")
    model_path = fsodbench.fit(data, tmp_path / "model", shots=10).path
    truth = fsodbench.open_dataset(data).test
    detector = fsodbench.load_detector(model_path, device="cpu", precision="fp32")
    truth = truth.with_classes(detector.classes)
    expected = fsodbench.score(truth, detector.predict(truth.images).detections)["ap50"]
    exported = fsodbench.export_model(model_path, tmp_path / "model.onnx")
    outputs = run_onnx_runtime(exported.path, map(load_image, truth.images))
    assert expected > 0.6
    assert fsodbench.score(truth, collect_detections(outputs))["ap50"] == pytest.approx(expected, abs=0.005)
