"""Converting checkpoints that have the published keys and random weights."""

import json
import sys
import zipfile
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from golden_cases import read_keys
from PIL import Image

from fsodbench.data.catalog import CLASSES
from fsodbench.data.sampling.splits import get_named_split
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.io.checkpoints import NOVEL_QUERIES, convert_key
from fsodbench.methods.io.convert import convert
from fsodbench.methods.io.model_file import load_model, save_model

VOC = get_named_split("voc", "1").classes
COCO_NOVEL_LABELS = [*range(7), 8, *range(14, 20), 39, 56, 57, 58, 60, 62]
QUERIES = "roi_head.prototypes_distillation.query_embed.weight"


@pytest.fixture
def build_checkpoint(get_shared_path):
    """Builds a narrow checkpoint with the published keys."""

    def build_content(model="fpd", dataset="voc"):
        classes = VOC if dataset == "voc" else CLASSES["coco"]
        method = "ffa" if model == "fpd" else model
        narrow = resolve_settings(method, "paper", variant={"backbone": {"depth": 14, "width": 4}})
        model_state = build_model(narrow.parts, len(classes)).state_dict()
        keys = read_keys(get_shared_path(f"golden/keys_{model}_{dataset}.csv"))
        torch.manual_seed(0)
        state = {
            key: torch.rand(model_state[convert_key(key)].shape)
            for key in keys
            if convert_key(key) in model_state
        }
        if model == "fpd":
            state |= {key: torch.rand(keys[key][0]) for key in (QUERIES, NOVEL_QUERIES)}
        return {"state_dict": state, "meta": {"CLASSES": classes}}

    return build_content


@pytest.fixture
def save_checkpoint(tmp_path):
    def save_content(content):
        torch.save(content, tmp_path / "published.pth")
        return tmp_path / "published.pth", tmp_path / "converted.safetensors"

    return save_content


def test_coco_class_reordering_preserves_head_rows_and_queries(build_checkpoint, save_checkpoint):
    published = build_checkpoint("fpd", "coco")
    source, out = save_checkpoint(published)
    assert any("CLIP" in note for note in convert(source, out).notes)
    converted = load_model(out)
    state = published["state_dict"]

    order = [label for label in range(80) if label not in COCO_NOVEL_LABELS] + COCO_NOVEL_LABELS
    assert converted.classes == tuple(CLASSES["coco"][label] for label in order)
    head = converted.model.head
    vector = torch.rand(head.width)

    def apply_published_layer(name):
        return state[f"roi_head.bbox_head.{name}.weight"] @ vector + state[f"roi_head.bbox_head.{name}.bias"]

    logits, deltas = head(vector)
    torch.testing.assert_close(logits, apply_published_layer("fc_cls")[[*order, 80]])
    torch.testing.assert_close(deltas, apply_published_layer("fc_reg").view(80, 4)[order])
    torch.testing.assert_close(head.meta(vector), apply_published_layer("fc_meta")[order])
    # Truck is the first base class, and boat the eighth novel one.
    queries = dict(zip(converted.classes, converted.model.aggregator.queries, strict=True))
    assert torch.equal(queries["truck"], state[QUERIES][:5])
    assert torch.equal(queries["boat"], state[NOVEL_QUERIES][35:40])


@pytest.mark.parametrize(
    ("model", "dataset", "expected"),
    [
        ("meta_rcnn", "voc", (600, "whole", 1, [1, 1, 0, 0])),
        ("fpd", "voc", (800, "fpd_voc", 1, [1, 1, 0, 0])),
        ("fpd", "coco", (800, "fpd_coco", 32, [0, 0, 0, 0])),
    ],
)
def test_conversion_uses_the_published_preprocessing(
    build_checkpoint, save_checkpoint, model, dataset, expected
):
    source, out = save_checkpoint(build_checkpoint(model, dataset))
    convert(source, out)
    converted = load_model(out)
    preprocessing = (
        converted.settings.query.short_side_px,
        converted.settings.support.mode,
        converted.model.backbone.pad_to,
    )
    assert (*preprocessing, converted.notes["box_offset_px"]) == expected


def test_data_parallel_base_checkpoint_converts(build_checkpoint, save_checkpoint):
    published = build_checkpoint()
    state = published["state_dict"]
    del state[NOVEL_QUERIES]
    for name, rows in (("fc_cls", 16), ("fc_reg", 60), ("fc_meta", 15)):
        state |= {key: x[:rows] for key, x in state.items() if name in key}
    state |= {f"support_{key}": x for key, x in state.items() if key.startswith("backbone.")}
    parallel = {f"module.{key}": x for key, x in state.items()}
    conversion = convert(
        *save_checkpoint({"state_dict": parallel, "meta": {"CLASSES": VOC[:15]}, "optimizer": {"lr": 1}})
    )
    assert (conversion.method, conversion.classes, conversion.unused) == ("ffa", VOC[:15], ())


def test_every_unused_key_is_reported(build_checkpoint, save_checkpoint, run_cli):
    published = build_checkpoint("meta_rcnn")
    extra = {"roi_head.vae.mean.weight": torch.ones(2), "support_backbone.conv1.weight": torch.ones(2)}
    published["state_dict"] |= extra
    source, out = save_checkpoint(published)
    assert json.loads(run_cli("convert", source, "-o", out, "--json")[1])["unused"] == list(extra)
    assert all(key in run_cli("convert", source, "-o", out)[1] for key in extra)


def test_missing_tensors_and_shape_mismatches_are_all_reported(build_checkpoint, save_checkpoint, run_cli):
    published = build_checkpoint()
    del (
        published["state_dict"]["backbone.layer2.0.bn1.bias"],
        published["state_dict"]["roi_head.linear3.bias"],
    )
    published["state_dict"]["roi_head.rpn_head.rpn_cls.bias"] = torch.ones(15)
    source, out = save_checkpoint(published)
    status, _, message = run_cli("convert", source, "-o", out)
    assert status == 2 and not out.exists()
    for error in ("layer2.0.bn1.bias is missing", "merge.bias is missing", "objectness.bias is 15, not 30"):
        assert error in message


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ({"meta": PurePosixPath("x")}, "could run code"),
        ([1, 2], "no state dict"),
        ({"fc.weight": torch.ones(2)}, "not a checkpoint of FPD"),
        (b"", "corrupt"),
        (b"<html>Quota exceeded</html>", "corrupt"),
        (b"PK\x03\x04 truncated", "corrupt"),
    ],
)
def test_non_checkpoint_files_are_rejected(save_checkpoint, run_cli, content, expected_message):
    source, out = save_checkpoint(content)
    if isinstance(content, bytes):
        source.write_bytes(content)
    status, _, message = run_cli("convert", source, "-o", out)
    assert status == 2 and expected_message in message


def test_non_model_output_is_not_overwritten(save_checkpoint, run_cli):
    source, _ = save_checkpoint({})
    (notes := source.with_name("notes.txt")).write_text("mine")
    for existing_path in (source, notes):
        assert "exists and is not a model" in run_cli("convert", source, "-o", existing_path)[2]
    assert notes.read_text() == "mine"


def test_only_a_conversion_of_the_same_checkpoint_is_replaced(build_checkpoint, save_checkpoint, run_cli):
    content = build_checkpoint("meta_rcnn")
    source, out = save_checkpoint(content)
    assert [run_cli("convert", source, "-o", out)[0] for _ in range(2)] == [0, 0]
    save_checkpoint(content | {"meta": {"CLASSES": ("other", *VOC[1:])}})
    assert "other classes" in run_cli("convert", source, "-o", out)[2]
    source = source.rename(source.with_name("second.pth"))
    assert "converted from published.pth" in run_cli("convert", source, "-o", out)[2]
    assert "replace the input" in run_cli("convert", source, "-o", source, "--overwrite")[2]
    assert load_model(out).classes == VOC
    assert run_cli("convert", source, "-o", out, "--overwrite")[0] == 0
    assert load_model(out).classes[0] == "other"


def test_listed_supports_are_cropped_in_label_order(
    build_checkpoint, save_checkpoint, run_cli, tmp_path, monkeypatch
):
    published = build_checkpoint("meta_rcnn")
    directory = tmp_path / "data" / "VOC2007" / "JPEGImages"
    directory.mkdir(parents=True)
    infos = []
    for label in reversed(range(20)):
        Image.new("RGB", (112, 56), (10 * label, 0, 0)).save(directory / f"{label}.png")
        annotation = {"bboxes": np.array([[label, 2, 50, 40]], np.float32), "labels": np.array([label])}
        infos.append(
            {"filename": f"VOC2007/JPEGImages/{label}.png", "width": np.int64(112), "ann": annotation}
        )
    published["meta"]["model_init_ann_cfg"] = [{"data_infos": infos}]
    source, out = save_checkpoint(published)
    with zipfile.ZipFile(source) as new, zipfile.ZipFile(tmp_path / "numpy1.pth", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", b"numpy.core."))

    written = []
    monkeypatch.setattr(
        sys.modules[convert.__module__],
        "save_model",
        lambda path, model: (written.append(model), save_model(path, model)),
    )
    for file in (source, tmp_path / "numpy1.pth"):
        assert convert(file, out, data=tmp_path / "data", overwrite=True).shots == 1
        support = written[-1].support
        assert [round(x[0].mean().item()) for x in support.crops.pixels] == list(range(0, 200, 10))
        assert support.boxes[:, 0].tolist() == [[2 * label, 8, 100, 160] for label in range(20)]
    loaded = load_model(out)
    assert (loaded.support, loaded.memory.labels.tolist()) == (None, list(range(20)))
    (directory / "7.png").unlink()
    assert "7.png" in run_cli("convert", source, "-o", out, "--overwrite", "--data", tmp_path / "data")[2]
