"""The `transformers` adapters against that library's own post-processing.

Only DETR has pretrained weights here. The other architectures are tiny, with random weights.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from runner_cases import run_study
from safetensors.torch import load_file, save_file
from tiny import write_study
from transformers_cases import LABELS, write_checkpoint

import fsodbench
from fsodbench.data import scenes
from fsodbench.data.datasets import read_labels
from fsodbench.data.transforms.resize import read_pixels
from fsodbench.errors import StudyError
from fsodbench.methods.config.keys import describe_parts
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Images, Memory, Target
from fsodbench.methods.external.fixed_vocabulary import map_vocabulary
from fsodbench.methods.external.hub_models import load_hub_model, load_hub_object
from fsodbench.methods.external.hub_network import DEFAULT_CHECKPOINT
from fsodbench.methods.state import load_pretrained
from fsodbench.types import Detections

PIXELS = torch.randint(256, (3, 60, 90), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
IMAGE = Image.fromarray(PIXELS.permute(1, 2, 0).numpy())


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    """An architecture's directory, model and processor."""

    @cache
    def write_once(architecture):
        directory = tmp_path_factory.mktemp("checkpoints") / architecture
        return str(directory), *write_checkpoint(directory, architecture)

    return write_once


def load_detector(checkpoint, method="transformers", **settings):
    parts = resolve_settings(
        method, "tiny", variant={"detector": {"checkpoint": checkpoint, **settings}}
    ).parts
    load_pretrained(model := build_model(parts, class_count=0))
    return model.eval()


@torch.no_grad()
def detect_objects(model, class_names, pixels=PIXELS):
    memory = Memory(torch.arange(len(class_names)), class_names=tuple(class_names))
    return model.detect(Images.of([pixels]), memory)[0]


def assert_same_detections(actual, boxes, scores, labels):
    order = scores.argsort(descending=True, stable=True)[:100]
    assert len(scores.unique()) > 1
    torch.testing.assert_close(actual.scores, scores[order], atol=1e-4, rtol=0)
    torch.testing.assert_close(actual.boxes, boxes[order], atol=0.01, rtol=0)
    assert actual.labels.tolist() == labels[order].tolist()


def test_labels_map_by_name_synonym_and_setting():
    classes = ("Aeroplane", "sofa", "vehicle", "car", "unicorn")
    assert map_vocabulary(LABELS, classes, {}) == [-1, 0, 1, 3, -1, -1]
    assert map_vocabulary(LABELS, classes, {"vehicle": ("car", "Truck"), "sofa": ()}) == [-1, 0, -1, 2, 2, -1]
    assert map_vocabulary(LABELS, classes, {"unicorn": "*"}) == [4, 0, 1, 3, 4, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no label for unicorn, dragon"),
        ({"classes": {"unicorn": "persn"}}, "did you mean 'person'"),
        ({"classes": {"unicorn": "car", "dragon": "car"}}, "to both 'unicorn' and 'dragon'"),
        ({"prompt": "a {}"}, "takes no text"),
        ({"prompt": "a photo"}, "must contain {}"),
        ({"processor": {"sise": 3}}, "did you mean 'size'"),
    ],
)
def test_invalid_setting_is_rejected(get_checkpoint, settings, message):
    with pytest.raises(StudyError, match=message):
        detect_objects(load_detector(get_checkpoint("detr")[0], **settings), ("unicorn", "dragon"))


def test_class_without_a_label_gets_one_warning_and_no_detections(get_checkpoint, caplog):
    detector = load_detector(get_checkpoint("deformable_detr")[0], classes={"dragon": []})
    for _ in range(2):
        assert set(detect_objects(detector, ("unicorn", "sofa", "dragon")).labels.tolist()) == {1}
    assert caplog.text.count("no label for unicorn, which") == 1


def test_unloadable_checkpoint_names_the_cause(tmp_path):
    with pytest.raises(StudyError, match="Cannot load"):
        load_detector(str(tmp_path))
    with pytest.raises(StudyError, match="neither a directory nor a repository"):
        load_detector(str(tmp_path / "absent"))
    write_checkpoint(tmp_path, "detr")
    weights = load_file(path := tmp_path / "model.safetensors")
    del weights["class_labels_classifier.bias"]
    save_file({name: x.clone() for name, x in weights.items()}, path)
    with pytest.raises(StudyError, match="lacks 1 weights"):
        load_detector(str(tmp_path))


def test_concurrent_loads_restore_the_functions_that_transformers_patches(get_checkpoint):
    directory, model, _ = get_checkpoint("deformable_detr")

    def list_patched_functions():
        return [type(model).tie_weights, torch.linspace, torch.nn.init.normal_]

    expected = list_patched_functions()
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(load_hub_model, ["AutoModelForObjectDetection"] * 4, [directory] * 4))
    assert list_patched_functions() == expected
    for other in loaded:
        torch.testing.assert_close(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("architecture", ["detr", "deformable_detr"])
@torch.no_grad()
def test_fixed_vocabulary_equals_the_processors_output(get_checkpoint, architecture):
    directory, model, processor = get_checkpoint(architecture)
    outputs = model(**processor(IMAGE, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.0, [(60, 90)])
    class_names = list(model.config.id2label.values())[::-1]
    with torch.autocast("cpu"):
        actual = detect_objects(load_detector(directory), class_names)
    labels = len(class_names) - 1 - expected["labels"]
    assert_same_detections(actual, expected["boxes"], expected["scores"], labels)


@torch.no_grad()
def test_owlv2_equals_the_processors_output(get_checkpoint):
    directory, model, processor = get_checkpoint("owlv2")
    outputs = model(**processor(IMAGE, [["a sea star", "a cat", "a kitten"]], return_tensors="pt"))
    (expected,) = processor.post_process_grounded_object_detection(outputs, 0.0, [(60, 90)])
    detector = load_detector(directory, prompt="a {}", classes={"pet": ["cat", "kitten"]})
    actual = detect_objects(detector, ("sea_star", "pet"))
    assert_same_detections(actual, expected["boxes"], expected["scores"], expected["labels"].clamp(max=1))


@torch.no_grad()
def test_grounding_dino_averages_each_classs_tokens_and_splits_long_captions(get_checkpoint):
    directory, model, processor = get_checkpoint("grounding_dino")
    parts = []
    # [CLS] cat . traffic light . dog ##s . [SEP] has the maximum length.
    for phrases, token_spans in (
        (["cat", "traffic light", "dogs"], {0: slice(1, 2), 1: slice(3, 5), 2: slice(6, 8)}),
        (["light"], {3: slice(1, 2)}),
    ):
        outputs = model(**processor(IMAGE, [phrases], return_tensors="pt"))
        (result,) = processor.post_process_grounded_object_detection(
            outputs, threshold=0, target_sizes=[(60, 90)]
        )
        for label, span in token_spans.items():
            scores = outputs.logits[0, :, span].sigmoid().mean(dim=1)
            parts.append((result["boxes"], scores, torch.full(scores.shape, label)))
    detector = load_detector(directory)
    actual = detect_objects(detector, ("Cat", "traffic_light", "dogs", "light"))
    assert_same_detections(actual, *map(torch.cat, zip(*parts, strict=True)))
    with pytest.raises(StudyError, match="has 8 tokens, expected 1 to 7"):
        detect_objects(detector, ("cat " * 8,))


@pytest.mark.parametrize(
    "architecture", ["detr", "owlv2", pytest.param("grounding_dino", marks=pytest.mark.slow)]
)
def test_adapter_passes_check_method(get_checkpoint, architecture, run_cli):
    setting = f"detector.checkpoint = {json.dumps(get_checkpoint(architecture)[0])}"
    status, stdout, _ = run_cli("check-method", "transformers", "--set", setting, "--json")
    assert (status, json.loads(stdout)["failures"]) == (0, {})


@pytest.mark.slow
def test_finetuned_adapter_passes_check_method(get_checkpoint):
    settings = {"detector": {"checkpoint": get_checkpoint("deformable_detr")[0]}, "finetune": {"lr": 0.003}}
    failures = fsodbench.check_method("transformers_finetuned", settings)
    assert "overfits_two_images" in failures and not any(failures.values())


def test_finetuning_loss_equals_the_models_own_with_ignored_pixels_hidden(get_checkpoint):
    directory, model, processor = get_checkpoint("detr")
    network = load_detector(directory, "transformers_finetuned").network
    class_names = ("unicorn", "sofa")  # The outputs "toaster", which is the last, and "couch".
    objects = [{"bbox": [9, 6, 18, 30], "category_id": 5}, {"bbox": [45, 0, 45, 15], "category_id": 2}]
    annotations = {"image_id": 0, "annotations": [row | {"area": 1} for row in objects]}
    expected = model(**processor(IMAGE, annotations=annotations, return_tensors="pt")).loss
    boxes, labels = torch.tensor([[9.0, 6, 27, 36], [45, 0, 90, 15]]), torch.tensor([0, 1])
    torch.testing.assert_close(
        network.compute_loss(PIXELS, Target(boxes, labels, boxes), class_names), expected
    )

    mirrored = PIXELS.clone()
    mirrored[:, 40:] = PIXELS[:, 40:].flip(2)
    target = Target(boxes, labels, torch.tensor([[0.0, 40, 90, 60]]))
    first, second = (network.compute_loss(pixels, target, class_names) for pixels in (PIXELS, mirrored))
    assert first == second != expected
    with pytest.raises(StudyError, match="only 6 unmapped outputs"):
        network.assign_outputs(tuple("abcdefg"))


def test_job_key_depends_on_the_content_of_a_checkpoint_directory(tmp_path):
    descriptions = []
    for name, seed in (("a", 0), ("b", 0), ("a", 1)):
        write_checkpoint(tmp_path / name, "detr", seed)
        variant = {"detector": {"checkpoint": str(tmp_path / name)}}
        descriptions.append(describe_parts(resolve_settings("transformers", "tiny", variant=variant).parts))
    assert descriptions[0] == descriptions[1] != descriptions[2]


@pytest.mark.parametrize(
    ("method", "architecture", "shots"),
    [("transformers", "owlv2", 0), ("transformers_finetuned", "deformable_detr", 2)],
)
def test_study_scores_the_adapter(get_checkpoint, tmp_path, method, architecture, shots):
    methods = [{"name": method, "settings": {"detector": {"checkpoint": get_checkpoint(architecture)[0]}}}]
    plan, outcome = run_study(write_study(tmp_path / "study.toml", methods=methods, shots=[shots]))
    assert outcome.failures == {}
    assert plan.protocol.pretraining == architecture
    assert set(scenes.NOVEL) <= set(fsodbench.load_results(outcome.folder, "class_scores")["class"])


@pytest.mark.parametrize("image_count", [1, pytest.param(4, marks=pytest.mark.slow)])
@torch.no_grad()
def test_pretrained_detr_equals_the_processors_output_on_coco(get_shared_path, image_count):
    """The slow case downloads the model if necessary, and runs at its full resolution."""
    if image_count == 1 and not try_to_load_from_cache(DEFAULT_CHECKPOINT, "model.safetensors"):
        pytest.skip(f"{DEFAULT_CHECKPOINT} is not cached")
    options = {"size": {"shortest_edge": 320, "longest_edge": 533}} if image_count == 1 else {}
    truth = read_labels(get_shared_path("data/tiny_coco"), subset="val2017")[0].with_images(
        range(image_count)
    )
    detector = load_detector(DEFAULT_CHECKPOINT, processor=options)
    model = load_hub_model("DetrForObjectDetection", DEFAULT_CHECKPOINT)
    processor = load_hub_object("DetrImageProcessor", DEFAULT_CHECKPOINT)
    parts = []
    for index, info in enumerate(truth.images):
        with Image.open(info.path) as image:
            outputs = model(**processor(image.convert("RGB"), return_tensors="pt", **options))
        (expected,) = processor.post_process_object_detection(outputs, 0.0, [(info.height, info.width)])
        labels = torch.tensor(
            [truth.classes.index(model.config.id2label[x]) for x in expected["labels"].tolist()]
        )
        actual = detect_objects(detector, truth.classes, read_pixels(info))
        assert_same_detections(actual, expected["boxes"], expected["scores"], labels)
        parts.append(Detections.of([index] * len(labels), actual.labels, actual.boxes, actual.scores))
    assert fsodbench.score(truth, Detections.concatenate(parts))["ap50"] > 0.3
