"""Studies whose source model comes from another dataset's base training, or from a model file."""

import shutil

import pytest
import torch
from cross_domain_cases import CLASSES, make_study, write_target
from runner_cases import NOVEL, run_study

from fsodbench.analysis.storage.results import Results
from fsodbench.bench.forecast import forecast
from fsodbench.bench.jobs.tasks import MODEL
from fsodbench.bench.jobs.transfer import remove_classes
from fsodbench.bench.planning.plan import plan_study
from fsodbench.errors import DataError, StudyError
from fsodbench.methods.config.resolution import list_recipe_methods, resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.io.model_file import SavedModel, load_model, save_model
from fsodbench.methods.state import get_model_state, set_model_state
from fsodbench.store import Store

ONE_RUN = {"shots": [1], "seeds": [0]}


@pytest.fixture
def target(tmp_path):
    return write_target(tmp_path / "target")


def load_job_model(job):
    return load_model(Store().get_job_directory(job.key) / MODEL)


def write_model(path, method="tfa", seed=5, **overrides):
    settings = resolve_settings(method, "tiny", None, overrides)
    model = build_model(settings.parts, class_count=4, seed=seed)
    save_model(path, SavedModel(model, settings, tuple("abcd")))
    return model


def test_base_training_on_the_source_initialises_the_target(target, scene_data, tmp_path):
    source = {"name": "scenes", "path": str(scene_data), "novel": NOVEL}
    methods = [{"name": "ffa", "settings": {"finetune.frozen": ["rpn"]}}, "frw", "proto_rcnn"]
    study = make_study(methods=methods, source=source, **ONE_RUN)
    plan, outcome = run_study(study, tmp_path / "out", data=target)
    assert not outcome.failures

    within_source = plan_study(study | {"dataset": source, "source": None}, precision="fp32")
    for run, run_jobs in plan.runs.items():
        base, finetune = run_jobs.trainings
        assert base.key == within_source.runs[run].trainings[0].key
        assert load_job_model(finetune).classes == CLASSES
    before, after = (load_job_model(job).model for job in next(iter(plan.runs.values())).trainings)
    torch.testing.assert_close(after.rpn.state_dict(), before.rpn.state_dict(), rtol=0, atol=0)
    assert Results(outcome.folder).info.get_pretraining("ffa").endswith("base training on scenes")
    counts = forecast(study | {"dataset": {"name": "absent", "novel": "all"}}).jobs
    assert (counts["base"]["to_do"], counts["finetune"]["to_do"]) == (3, 3)


def test_source_option_makes_every_class_a_base_class(target, scene_data):
    plan = plan_study(make_study(**ONE_RUN), target, source=scene_data)
    (run_jobs,) = plan.runs.values()
    assert set(NOVEL) < set(run_jobs.trainings[0].task.spec.data.images.classes)


def test_model_file_replaces_base_training(target, tmp_path):
    model = write_model(path := tmp_path / "source.safetensors")
    method = {"name": "tfa", "source_model": str(path), "settings": {"finetune.steps": 0}}
    study = make_study(methods=[method], **ONE_RUN)
    plan, outcome = run_study(study, tmp_path / "out", data=target)
    assert not outcome.failures
    ((training,),) = (run_jobs.trainings for run_jobs in plan.runs.values())
    adapted = load_job_model(training).model
    torch.testing.assert_close(adapted.rpn.state_dict(), model.rpn.state_dict(), rtol=0, atol=0)
    assert len(adapted.head.classifier.weight) == len(CLASSES) + 1

    write_model(path, seed=6)
    (run_jobs,) = plan_study(study, target, precision="fp32").runs.values()
    assert run_jobs.last_training.key != training.key


@pytest.mark.parametrize("method", list_recipe_methods("tiny"))
def test_weights_without_classes_fit_the_model_without_classes(method):
    parts = resolve_settings(method, "tiny").list_stages()[-1].parts
    weights = remove_classes(get_model_state(build_model(parts, class_count=3)), parts)
    model = build_model(parts, class_count=0, seed=1)
    set_model_state(model, weights)
    torch.testing.assert_close(get_model_state(model), weights)


def test_background_row_is_transferred():
    parts = resolve_settings("tfa", "tiny").parts
    weights = get_model_state(build_model(parts, class_count=3))
    key = "head.classifier.weight"
    assert torch.equal(remove_classes(weights, parts)[key], weights[key][3:])


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        ("frw", {}, "`detector.kind` is fcos in"),
        ("tfa", {"backbone": {"learned": 8}}, "`backbone.learned` is 8 in"),
        ("tfa", {"rpn": {"width": 8}}, "has the shape"),
    ],
)
def test_incompatible_model_file_is_rejected(target, tmp_path, method, overrides, message):
    write_model(path := tmp_path / "source.safetensors", method, **overrides)
    with pytest.raises(StudyError, match=message):
        plan_study(make_study(methods=[{"name": "tfa", "source_model": str(path)}]), target)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": {"name": "coco"}}, "--source"),
        ({"source": {"name": "coco", "novel": "all"}}, "needs base classes"),
        ({"source": {"name": "voc", "splits": [1, 2]}}, "one split"),
        ({"source": {"name": "coco"}, "dataset": {"name": "t", "novel": ["crab"]}}, "no base classes"),
        ({"methods": [{"name": "tfa", "source_model": "absent.safetensors"}]}, "there is no file"),
    ],
)
def test_invalid_source_is_rejected(target, keys, message):
    with pytest.raises(StudyError, match=message):
        plan_study(make_study(**keys), target)


def test_source_that_contains_a_test_image_is_rejected(target, mutable_data):
    shutil.copy(next((mutable_data / "train").iterdir()), target / "test/1.jpg")
    with pytest.raises(DataError, match="training images of the source duplicate a test image"):
        plan_study(make_study(), target, source=mutable_data)
