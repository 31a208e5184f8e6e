"""Commands that read a study's trained models from the store: `predict`, `export` and `errors`."""

import json
from contextlib import chdir

import numpy as np
import pytest
from runner_cases import run_study, write_scene_study
from small_datasets import make_image

import fsodbench
from fsodbench.analysis.storage.results import Results
from fsodbench.bench.diagnosis.model_outputs import find_proposals
from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.fitting.sources import list_images
from fsodbench.bench.jobs.tasks import load_predictor
from fsodbench.data.transforms.augment import View
from fsodbench.errors import UserError
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.conformance import Fixture
from fsodbench.methods.contract import Memory
from fsodbench.store import Store


@pytest.fixture(scope="module")
def finished_study(scene_data, tmp_path_factory):
    """The directory of a tiled study that has been run, and its plan."""
    directory = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch, chdir(directory):
        patch.setenv("FSODBENCH_HOME", str(directory / "home"))
        study = write_scene_study(
            directory, scene_data, methods=["tfa", "xqsa"], dataset={"tile_px": 160, "tile_overlap": 0.4}
        )
        plan, _ = run_study(study, "runs/small")
    return directory, plan


@pytest.fixture
def plan(finished_study, home, monkeypatch):
    directory, plan = finished_study
    monkeypatch.setenv("FSODBENCH_HOME", str(directory / "home"))
    monkeypatch.chdir(directory)
    return plan


def test_study_model_and_its_exported_file_reproduce_the_scored_detections(plan, tmp_path, run_cli):
    run = next(run for run in plan.runs if run.method == "xqsa")
    scored = Results(plan.request.study.parent / "runs/small").read_detections(run)
    expected = np.sort(scored.score[scored.image == 0])
    image = plan.data.test.images[0].path
    options = ["--method", "xqsa", "--precision", "fp32"]
    assert run_cli("export", "small.toml", "-o", tmp_path / "xqsa.safetensors", *options)[0] == 0
    for model in (["small.toml", *options], [tmp_path / "xqsa.safetensors", *options[2:]]):
        assert run_cli("predict", *model, image, "-o", tmp_path / "out.json")[0] == 0
        actual = sorted(
            row["score"] for row in json.loads((tmp_path / "out.json").read_text())["annotations"]
        )
        assert len(actual) and actual == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(
    ("run", "message"), [({}, "Choose one of tfa, xqsa"), ({"method": "tfa", "seed": 5}, "No model of tfa")]
)
def test_ambiguous_or_untrained_run_is_reported(plan, run, message):
    with pytest.raises(UserError, match=message):
        fsodbench.load_detector("small.toml", precision="fp32", **run)


def test_recorded_proposals_are_the_regions_that_the_model_classifies(plan):
    jobs = next(jobs for run, jobs in plan.runs.items() if run.method == "tfa")
    predictor, _ = load_predictor(
        jobs.inference, Store().get_job_directory(jobs.last_training.key), plan.runtime
    )
    image = plan.data.test.images[0]
    view = View.from_image(image, predictor.query_size)
    boxes, is_valid, _ = predictor.model.find_regions(predictor.loader.load_images([view]))
    expected = boxes[is_valid[..., 0]].numpy() * image.width / view.size[1]
    np.testing.assert_allclose(find_proposals(predictor, image), expected, atol=0.5)


def create_untrained_predictor(method):
    fixture = Fixture(resolve_settings(method, "tiny"))
    loader = Loader(None, Runtime("cpu", "fp32"))
    return Predictor(fixture.build_model(), fixture.support, fixture.settings.query, loader)


@pytest.mark.parametrize("chunk_size", [1, 3])
def test_proposals_of_a_conditioned_rpn_cover_every_class(chunk_size, monkeypatch):
    predictor = create_untrained_predictor("meta_frcnn")
    split_classes, propose_regions, expected = Memory.split_classes, predictor.model.rpn.propose_regions, []

    def record_proposals(*arguments):
        proposals = propose_regions(*arguments)
        expected.extend(x.boxes.numpy() for x in proposals)
        return proposals

    monkeypatch.setattr(Memory, "split_classes", lambda memory, _: split_classes(memory, chunk_size))
    monkeypatch.setattr(predictor.model.rpn, "propose_regions", record_proposals)
    (image,) = list_images(make_image(size=(96, 96)))
    actual = find_proposals(predictor, image)
    scale = image.width / View.from_image(image, predictor.query_size).size[1]
    assert len(expected) == 3
    np.testing.assert_allclose(actual, scale * np.concatenate(expected), atol=1e-3)


@pytest.mark.parametrize(("method", "has_proposals"), [("proto_rcnn", True), ("mask_proto", False)])
def test_only_suppressions_of_proposals_are_recorded(method, has_proposals):
    (image,) = list_images(make_image(size=(96, 96)))
    assert (find_proposals(create_untrained_predictor(method), image) is not None) == has_proposals


def test_errors_of_a_study_have_proposals_and_maps_on_the_sampled_images(plan):
    analysis = fsodbench.analyse_study_errors("small.toml", "tfa", "xqsa", model_images=2, precision="fp32")
    truth, (tfa, xqsa) = analysis.truth, analysis.outputs.values()
    assert (tfa.map_kind, xqsa.map_kind, xqsa.proposals) == ("class_score", "attention", None)
    sampled = truth.objects[np.isin(truth.objects.image, [0, 3])]
    assert {image for image, _ in xqsa.maps} == {0, 3} == set(tfa.proposals.image)
    assert xqsa.maps.keys() >= set(zip(sampled.image, sampled.label, strict=True))
    # Only the second row and column of tiles reach the scene's far corner.
    assert all(values[-1, -1] > 0 and values.max() == 255 for values in xqsa.maps.values())
    assert (tfa.proposals.boxes[:, 2:].max(axis=0) > 160).all()
    recall = analysis.proposal_recall.query("size == 'all'")
    assert recall["stage"].tolist() == ["proposals", "any_class", "hit", "any_class", "hit"]
    assert (recall["objects"] == len(sampled)).all()


def test_errors_need_no_model_and_find_images_through_data(plan, scene_data, home, monkeypatch):
    analysis = fsodbench.analyse_study_errors("runs/small", "tfa", data=scene_data)
    assert [image.path for image in analysis.truth.images] == [image.path for image in plan.data.test.images]
    monkeypatch.setenv("FSODBENCH_HOME", str(home))
    analysis = fsodbench.analyse_study_errors("small.toml", "tfa", precision="fp32")
    assert not analysis.outputs["tfa"].maps and "the store has no model" in analysis.notes[0]
    with pytest.raises(UserError, match="Available: --shots 2 --seed 0"):
        fsodbench.analyse_study_errors("small.toml", "tfa", shots=5)
