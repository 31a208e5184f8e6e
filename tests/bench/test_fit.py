"""`fit`, `predict` and `new`, on coloured squares that a tiny random backbone can learn."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import write_study

import fsodbench
from fsodbench.analysis.cross_validation import select_validation_images
from fsodbench.bench.config.study import read_study
from fsodbench.bench.engine import stages
from fsodbench.bench.fitting.fit import choose_method
from fsodbench.data.boxes import compute_iou
from fsodbench.data.sampling.training_sets import IGNORED
from fsodbench.data.transforms.scale import Scale
from fsodbench.errors import UserError
from fsodbench.methods.config.recipes import read_recipe
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.io import model_file
from fsodbench.store import compute_checksum

COLOURS = {"=red": (220, 40, 40), "NA": (50, 70, 230)}


def write_image(path, size, objects, seed=0):
    pixels = np.random.default_rng(seed).integers(90, 130, (size[1], size[0], 3), np.uint8)
    for label, (x1, y1, x2, y2) in objects:
        pixels[y1:y2, x1:x2] = list(COLOURS.values())[label]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_squares(directory, image_count=6, side=96, seed=0):
    """A YOLO directory without a split; each image holds one square of each colour."""
    rng = np.random.default_rng(seed)
    (directory / "labels").mkdir(parents=True)
    (directory / "classes.txt").write_text("\n".join(COLOURS))
    for index in range(image_count):
        corners = rng.integers(2, 18, (2, 2)) + rng.permutation([[0, 0], [48, 0], [0, 48], [48, 48]])[:2]
        objects = [(label, (x, y, x + 26, y + 26)) for label, (x, y) in enumerate(corners.tolist())]
        write_image(directory / "images" / f"{seed}-{index}.png", (side, side), objects, 100 * seed + index)
        rows = [
            f"{label} {(x + 13) / side} {(y + 13) / side} {26 / side} {26 / side}"
            for label, (x, y, _, _) in objects
        ]
        (directory / "labels" / f"{seed}-{index}.txt").write_text("\n".join(rows))
    return directory


def patch_input_sizes(patch):
    for name, value in (("_MIN_INPUT_PX", 96), ("_STEP_PX", 16), ("MAX_INPUT_PX", 192), ("_TILE_PX", 96)):
        patch.setattr(f"fsodbench.data.transforms.scale.{name}", value)


@pytest.fixture(autouse=True)
def small_input_sizes(monkeypatch):
    patch_input_sizes(monkeypatch)


@pytest.fixture(scope="module")
def fit_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit")
    with pytest.MonkeyPatch.context() as patch:
        patch_input_sizes(patch)
        patch.setenv("FSODBENCH_HOME", str(directory / "home"))
        patch.setitem(read_recipe("tiny")["finetune"], "steps", 90)
        return fsodbench.fit(
            write_squares(directory / "data"), directory / "model", recipe="tiny", precision="fp32"
        )


def test_fitted_model_reaches_high_estimated_and_test_ap50(fit_result, tmp_path, run_cli):
    assert fit_result.objects == {"=red": 6, "NA": 6}  # Without a test split, no image is held out.
    assert fit_result.estimate.images == 6
    assert 0.7 < fit_result.estimate.ap50 <= fit_result.estimate.high <= 1
    test_directory = write_squares(tmp_path / "test", seed=1)
    status, _, _ = run_cli(
        "predict", fit_result.path, test_directory / "images", "-o", tmp_path / "detections.json"
    )
    assert status == 0
    _, scores, _ = run_cli("score", test_directory, tmp_path / "detections.json", "--json")
    assert json.loads(scores)["ap50"] > 0.8


@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_label_files_and_drawings_keep_detections_above_the_threshold(fit_result, tmp_path, run_cli, format):
    images = write_squares(tmp_path / "test", image_count=2, seed=1) / "images"
    options = ("-o", tmp_path / "out", "--format", format, "--draw", tmp_path / "drawn", "--json")
    status, out, _ = run_cli("predict", fit_result.path, images, *options)
    detector = fsodbench.load_detector(fit_result.path)
    detections = detector.predict(images).to_frame()
    assert status == 0
    assert detector.threshold == fit_result.threshold
    assert json.loads(out)["written"] == (detections["score"] >= fit_result.threshold).sum() < len(detections)
    assert len(list((tmp_path / "out").glob("1-*"))) == len(list((tmp_path / "drawn").glob("*.jpg"))) == 2


def test_tiled_prediction_returns_boxes_in_image_coordinates(fit_result, tmp_path):
    objects = [(0, (30, 20, 56, 46)), (1, (330, 110, 356, 136))]
    write_image(tmp_path / "a-scene.png", (400, 160), objects)
    write_image(tmp_path / "b-photo.png", (192, 192), [(1, (100, 20, 152, 72))])
    detections = fsodbench.load_detector(fit_result.path).predict(tmp_path).to_frame()
    best = detections.loc[detections.groupby(["image", "class"])["score"].idxmax()].set_index(
        ["image", "class"]
    )
    for key, box, tolerance_px in (
        (("a-scene.png", "=red"), objects[0][1], 6),
        (("a-scene.png", "NA"), objects[1][1], 6),
        (("b-photo.png", "NA"), (100, 20, 152, 72), 12),
    ):
        assert best.loc[key, ["x1", "y1", "x2", "y2"]].tolist() == pytest.approx(box, abs=tolerance_px)


@pytest.mark.parametrize(("side_px", "zoom"), [(672, 1), (672, 3), (672, 7), (48, 1), (48, 0.5)])
def test_scale_search_detects_objects_at_any_image_size_and_resolution(fit_result, tmp_path, side_px, zoom):
    box = [round(zoom * x) for x in (10, 8, 36, 34)]
    write_image(tmp_path / "a.png", (side_px, side_px), [(0, box)])
    detections = fsodbench.load_detector(fit_result.path, precision="fp32").predict(tmp_path).detections
    assert detections.label[0] == 0
    assert compute_iou(detections.boxes[0], np.array(box, float)) > 0.5


def test_loaded_detector_reads_an_image_again_after_it_changes(fit_result, tmp_path):
    detector = fsodbench.load_detector(fit_result.path, precision="fp32")
    for label in (0, 1):
        write_image(tmp_path / "frame.png", (96, 96), [(label, (10, 8, 36, 34))])
        assert detector.predict(tmp_path).detections.label[0] == label


@pytest.fixture
def trainings(monkeypatch):
    """The image names and the labels of each training."""
    trainings = []
    train_model = stages.train_model

    def record_training(model, stage, episodes, *rest):
        images = episodes.data.images
        trainings.append(({image.name for image in images.images}, images.objects.label))
        return train_model(model, stage, episodes, *rest)

    monkeypatch.setattr(stages, "train_model", record_training)
    return trainings


def test_unused_labelled_images_replace_the_folds(tmp_path, trainings, monkeypatch):
    monkeypatch.setitem(read_recipe("tiny")["finetune"], "steps", 90)
    data = write_squares(tmp_path / "data", image_count=30)
    result = fsodbench.fit(data, tmp_path / "model", shots=8, recipe="tiny")
    assert len(trainings) == 1
    assert not result.is_cross_validated
    assert result.estimate.images == result.images
    assert result.estimate.ap50 > 0.7


def test_validation_images_exclude_the_shots_and_their_copies(tmp_path):
    data = write_squares(tmp_path / "data", image_count=5)
    for kind, suffix in (("images", "png"), ("labels", "txt")):
        shutil.copy(data / kind / f"0-0.{suffix}", data / kind / f"copy.{suffix}")
    labelled = fsodbench.read_labels(data)[0]
    assert labelled.images[5].name == "copy.png"
    for seed in range(5):
        selected = select_validation_images(labelled, np.array([0, 1]), seed)
        assert len(selected) == 2
        assert set(selected) < {2, 3, 4}
    assert select_validation_images(labelled, np.array([0, 1, 2]), 0) is None


def test_each_fold_trains_without_its_held_out_images(tmp_path, trainings):
    result = fsodbench.fit(
        write_squares(tmp_path / "data", image_count=5), tmp_path / "model", shots=3, recipe="tiny"
    )
    (all_names, labels), *folds = sorted(trainings, key=lambda entry: -len(entry[0]))
    assert np.bincount(labels[labels != IGNORED]).tolist() == [3, 3]
    held_out = [all_names - names for names, _ in folds]
    assert all(names < all_names for names, _ in folds)
    assert sum(map(len, held_out)) == len(set.union(*held_out)) == result.estimate.images


@pytest.mark.parametrize("method", ["proto_rcnn", "ffa", "xqsa"])
def test_model_file_is_deterministic_for_a_seed(tmp_path, method):
    data = write_squares(tmp_path / "data", image_count=3)
    paths = [fsodbench.fit(data, tmp_path / name, method=method, recipe="tiny").path for name in "ab"]
    assert compute_checksum(paths[0]) == compute_checksum(paths[1])


def test_single_image_yields_a_model_without_an_estimate(tmp_path, run_cli):
    status, out, _ = run_cli(
        "fit", write_squares(tmp_path / "data", image_count=1), "-o", tmp_path / "model", "--recipe", "tiny"
    )
    assert status == 0
    assert "No estimate" in out
    assert fsodbench.load_detector(tmp_path / "model").classes == tuple(COLOURS)


def test_small_objects_in_large_images_are_fitted_on_tiles(tmp_path):
    result = fsodbench.fit(
        write_squares(tmp_path / "data", image_count=3, side=400), tmp_path / "model", recipe="tiny"
    )
    assert result.scale.tile_px == round(96 * 26 / 24)
    assert result.objects == {"=red": 3, "NA": 3}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--shots", 7), "'=red' has 3 usable objects"),
        (("--classes", "=rad"), "did you mean '=red'"),
        (("--method", "ffaa"), "did you mean 'ffa'"),
        (("--seed", -1), "seed"),
    ],
)
def test_invalid_options_are_rejected_before_training(
    tmp_path, run_cli, monkeypatch, options, expected_message
):
    monkeypatch.delattr(stages, "train_model")
    data = write_squares(tmp_path / "data", image_count=3)
    status, _, errors = run_cli("fit", data, "-o", tmp_path / "model", "--recipe", "tiny", *options)
    assert status == 2
    assert expected_message in errors
    assert not (tmp_path / "model").exists()


def test_non_model_output_and_truncated_model_are_rejected(fit_result, tmp_path):
    data = write_squares(tmp_path / "data", image_count=3)
    with pytest.raises(UserError, match="not a model"):
        fsodbench.fit(data, data / "classes.txt", recipe="tiny")
    assert (data / "classes.txt").read_text() == "\n".join(COLOURS)
    (tmp_path / "truncated").write_bytes(fit_result.path.read_bytes()[:-100])
    with pytest.raises(UserError, match="corrupt"):
        fsodbench.load_detector(tmp_path / "truncated")


def test_replacing_a_model_of_other_classes_requires_overwrite(fit_result, tmp_path, run_cli, monkeypatch):
    data = write_squares(tmp_path / "data", image_count=1)
    path = shutil.copy(fit_result.path, tmp_path / "model")
    command = ("fit", data, "-o", path, "--recipe", "tiny")
    with monkeypatch.context() as patch:
        patch.delattr(stages, "train_model")
        status, _, message = run_cli(*command, "--classes", "NA")
    assert (status, path.read_bytes()) == (2, fit_result.path.read_bytes())
    assert "other classes (=red, NA)" in message and "--overwrite" in message

    assert run_cli(*command, "--classes", "NA,=red")[0] == 0
    assert run_cli(*command, "--classes", "NA", "--overwrite")[0] == 0
    assert model_file.load_model(path).classes == ("NA",)


@pytest.mark.parametrize(
    ("format", "edited_name"), [("coco", "out"), ("yolo", "out/1-0.txt"), ("voc", "drawn/1-0.jpg")]
)
def test_predict_rejects_edited_output_before_loading_the_model(
    fit_result, tmp_path, run_cli, monkeypatch, format, edited_name
):
    images = write_squares(tmp_path / "test", image_count=1, seed=1) / "images"
    edited = tmp_path / edited_name
    options = ("-o", tmp_path / "out", "--format", format, "--draw", tmp_path / "drawn")
    command = ("predict", fit_result.path, images, *options)
    assert [run_cli(*command)[0] for _ in range(2)] == [0, 0]
    original = edited.read_bytes()
    edited.write_bytes(original + b"\n")
    with monkeypatch.context() as patch:
        patch.delattr("fsodbench.bench.fitting.detector.load_model")
        assert run_cli(*command)[0] == 2
    assert edited.read_bytes() == original + b"\n"
    assert run_cli(*command, "--overwrite")[0] == 0
    assert edited.read_bytes() == original


def test_model_file_contains_no_crop_and_no_local_path(fit_result):
    tensors, header = model_file.read_tensors(fit_result.path)
    assert [key for key in tensors if key.startswith("/")] == ["/memory/labels"]
    assert fit_result.path.parent.name not in json.dumps(header)


def test_recipe_file_is_applied_and_its_path_is_not_stored(tmp_path, run_cli):
    (recipe := tmp_path / "short.toml").write_text('extends = "tiny"\n[finetune]\nsteps = 1\n')
    data = write_squares(tmp_path / "data", image_count=1)
    assert run_cli("fit", data, "-o", tmp_path / "model", "--recipe", recipe)[0] == 0
    assert model_file.load_model(tmp_path / "model").settings.finetune.steps == 1
    assert tmp_path.name.encode() not in (tmp_path / "model").read_bytes()


def test_new_study_uses_a_relative_data_path_and_is_not_overwritten(tmp_path, run_cli):
    data = write_squares(tmp_path / 'my "data"', image_count=8)
    path = tmp_path / "studies" / "squares.toml"
    assert run_cli("new", data, "--novel", "na", "--shots", 2, "-o", path)[0] == 0
    study, _ = read_study(path)
    assert (study.dataset.base, study.dataset.novel) == (("=red",), ("NA",))
    assert tomllib.loads(path.read_text())["dataset"]["path"] == '../my "data"'
    assert len(fsodbench.plan_study(path, recipe="tiny").runs) == len(study.methods) * len(study.seeds)
    assert run_cli("new", data, "--novel", "na", "--shots", 2, "-o", path)[0] == 2


def test_planning_leaves_the_shared_trunk_frozen(tmp_path):
    fsodbench.plan_study(write_study(tmp_path / "study.toml"))
    model = build_model(resolve_settings("meta_rcnn", "tiny").parts, class_count=2)
    assert not any(x.requires_grad for x in model.backbone.trunk.parameters())


def test_format_version_1_model_loads_all_weights_and_supports(tmp_path):
    """Never regenerate the fixture: it represents the model files that users have stored."""
    path = Path(__file__).with_name("model-v1.safetensors")
    stored, header = model_file.read_tensors(path)
    loaded = model_file.load_model(path)
    assert header["format_version"] == 1 and path.stat().st_size < 200_000
    assert all(torch.equal(x, stored[name]) for name, x in model_file.get_model_state(loaded.model).items())
    assert loaded.support.boxes.shape == (2, 3, 4)

    detector = fsodbench.load_detector(path)
    write_image(tmp_path / "a.png", (96, 96), [])
    assert (detector.classes, detector.threshold) == (("target", "star"), header["notes"]["threshold"])
    assert set(detector.predict(tmp_path / "a.png").to_frame()["class"]) <= {"target", "star"}


def test_format_version_2_model_predicts_as_its_version_1_source(tmp_path):
    """The fixture is `model-v1.safetensors`, saved as version 2. Never regenerate it."""
    write_image(tmp_path / "a.png", (96, 96), [(1, (10, 50, 36, 76))])
    paths = [Path(__file__).with_name(f"model-v{version}.safetensors") for version in (1, 2)]
    expected, actual = (
        fsodbench.load_detector(path, precision="fp32").predict(tmp_path, tile_px=0).detections
        for path in paths
    )
    assert model_file.read_tensors(paths[1])[1]["format_version"] == 2
    assert len(expected) > 0
    np.testing.assert_allclose(actual.score, expected.score, atol=1e-3)


@pytest.mark.parametrize(("shots", "expected"), [(None, True), (3, False)])
def test_empty_image_is_a_negative_unless_shots_is_set(tmp_path, monkeypatch, shots, expected):
    names = set()
    monkeypatch.setattr(
        stages,
        "train_model",
        lambda model, stage, episodes, *rest: names.update(
            image.name for image in episodes.data.images.images
        ),
    )
    data = write_squares(tmp_path / "data", image_count=3)
    write_image(data / "images" / "empty.png", (96, 96), [])
    fsodbench.fit(data, tmp_path / "model", shots=shots, recipe="tiny")
    assert ("empty.png" in names) == expected


@pytest.mark.parametrize(
    ("scale", "image_count", "recipe", "expected"),
    [
        (Scale(896, None, 640), 100, "laptop", "mask_proto"),
        (Scale(896, None, 640), 101, "laptop", "proto_rcnn"),
        (Scale(896, None, 640), 20, "demo", "proto_rcnn"),
        (Scale(448, None, 640), 20, "laptop", "proto_rcnn"),
        (Scale(672, 400, 4000), 20, "laptop", "proto_rcnn"),
    ],
)
def test_default_method_is_mask_proto_only_for_small_objects_in_few_images(
    scale, image_count, recipe, expected
):
    assert choose_method(scale, image_count, recipe) == expected
