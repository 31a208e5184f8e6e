"""Model files hold encoded supports: no pixels and no local paths."""

from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file

from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.fitting import export
from fsodbench.bench.fitting.fit import fit
from fsodbench.errors import UserError
from fsodbench.methods.config.resolution import list_recipe_methods, resolve_settings
from fsodbench.methods.conformance import Fixture, check_serialisation
from fsodbench.methods.io.model_file import SavedModel, load_model, save_model
from fsodbench.methods.io.tensor_file import read_tensors, write_tensors
from fsodbench.methods.state import get_cacheable_trunk, get_model_state, load_pretrained

CLASSES = ("a", "b", "c")


@torch.no_grad()
@pytest.mark.parametrize("method", [name for name in list_recipe_methods("tiny") if name != "fct"])
def test_stored_memory_has_no_pixels_and_works_in_both_precisions(method, tmp_path):
    fixture = Fixture(resolve_settings(method, "tiny"))
    model = fixture.build_model()
    path = tmp_path / "model"
    save_model(path, SavedModel(model, fixture.settings, CLASSES, fixture.support))
    tensors, header = read_tensors(path)
    loaded = load_model(path)

    assert (header["format_version"], loaded.support, loaded.shot_count) == (2, None, 3)
    assert all(key.startswith("/memory/") for key in tensors.keys() - get_model_state(model).keys())
    crops = fixture.support.crops
    if model.uses_support:  # The memory depends only on the backbone's feature maps.
        levels = model.backbone.compute_support_levels(fixture.support)
        model.backbone.compute_support_levels = lambda _: levels
        crops = replace(crops, pixel_batch=0 * crops.pixel_batch)
    expected_memory = model.encode(replace(fixture.support, crops=crops))
    torch.testing.assert_close(loaded.memory.get_tables(), expected_memory.get_tables())
    assert torch.equal(loaded.memory.labels, expected_memory.labels)

    for precision, tolerance in (("fp32", 1e-6), ("bf16", 0.03)):
        runtime = Runtime("cpu", precision)
        fresh_memory = Predictor(
            loaded.model, fixture.support, fixture.settings.query, Loader(None, runtime)
        ).memory
        with runtime.activate():
            actual, expected = (
                loaded.model.detect(fixture.images, memory)[0] for memory in (loaded.memory, fresh_memory)
            )
        assert actual.scores[0].item() == pytest.approx(expected.scores[0].item(), abs=tolerance)


def test_no_shareable_file_is_written_with_support_pixels(tmp_path, monkeypatch):
    fixture = Fixture(resolve_settings("fct", "tiny"))
    saved = SavedModel(fixture.build_model(), fixture.settings, CLASSES, fixture.support)
    monkeypatch.setattr(export, "load_saved_model", lambda _: saved)
    for name in ("model.safetensors", "model.onnx"):
        with pytest.raises(UserError, match="needs its supports' pixels"):
            export.export_model("study.toml", tmp_path / name)
    with pytest.raises(UserError, match="needs its supports' pixels"):  # Before the data is read.
        fit(tmp_path / "absent", tmp_path / "model.safetensors", method="fct", recipe="tiny")
    assert not list(tmp_path.glob("model.*"))
    check_serialisation(fixture)


@torch.no_grad()
def test_backbone_weights_given_as_a_path_are_embedded(tmp_path):
    weights_path = tmp_path / "private-weights.safetensors"
    path = tmp_path / "model"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        save_file(timm.create_model("test_resnet").state_dict(), weights_path)
    fixture = Fixture(
        resolve_settings("meta_rcnn", "tiny", variant={"backbone": {"weights": str(weights_path)}})
    )
    model = fixture.build_model()
    random_weights = {key: x.clone() for key, x in get_cacheable_trunk(model).state_dict().items()}
    load_pretrained(model)
    save_model(path, SavedModel(model, fixture.settings, CLASSES, fixture.support))
    weights_path.unlink()

    assert b"private-weights" not in path.read_bytes()
    loaded = load_model(path)
    actual = loaded.model.detect(fixture.images, loaded.memory)[0]
    torch.testing.assert_close(actual.scores, fixture.detect_objects(model)[0].scores)
    # Loading must not modify the random trunk that other models of the process share.
    torch.testing.assert_close(get_cacheable_trunk(fixture.build_model()).state_dict(), random_weights)


def test_files_without_supports_keep_format_version_1(tmp_path):
    fixture = Fixture(resolve_settings("meta_rcnn", "tiny"))
    save_model(tmp_path / "model", SavedModel(fixture.build_model(), fixture.settings, CLASSES))
    write_tensors(tmp_path / "cache-entry", {"x": torch.ones(1)}, {})
    assert [read_tensors(tmp_path / name)[1]["format_version"] for name in ("model", "cache-entry")] == [1, 1]
