"""A user's own recipe file, with and without `extends`."""

import pandas as pd
import pytest
from checkout import ROOT
from plugin_cases import PLUGINS, plan_methods, run_methods

import fsodbench
from fsodbench.errors import StudyError

TINY_RECIPE = (ROOT / "fsodbench/methods/recipes/tiny.toml").read_text(encoding="utf-8")
INFERENCE_RECIPE = """
other_objects = "ignore"
query = { short_side_px = 96, long_side_px = 96 }
support = { side_px = 32 }
"""


def plan_recipe(directory, text, methods=("meta_rcnn",), name="custom.toml", **study_keys):
    (directory / name).write_text(text, encoding="utf-8")
    return plan_methods(directory, methods, recipe=name, **study_keys)


def list_job_keys(plan):
    return [job.key for jobs in plan.runs.values() for job in (*jobs.trainings, jobs.predict)]


@pytest.mark.parametrize("text", ['extends = "tiny"', TINY_RECIPE], ids=["extends", "complete"])
def test_recipe_file_equal_to_a_built_in_recipe_shares_its_jobs(tmp_path, text):
    assert list_job_keys(plan_recipe(tmp_path, text)) == list_job_keys(plan_methods(tmp_path, ["meta_rcnn"]))


def test_recipe_file_overrides_its_parent_and_study_overrides_recipe_file(tmp_path):
    (tmp_path / "custom.toml").write_text('extends = "tiny"\nbase.steps = 1\nfinetune.steps = 1')
    settings = {"custom": {"finetune": {"steps": 2}}}
    study = run_methods(tmp_path, ["meta_rcnn"], recipe="custom.toml", settings=settings)
    (jobs,) = study.plan.runs.values()
    assert [job.units for job in jobs.trainings] == [1, 2]
    assert pd.unique(fsodbench.load_results(study.directory)["recipe"]).tolist() == ["custom"]


def test_recipe_option_is_relative_to_the_working_directory(tmp_path, monkeypatch):
    plan_methods(tmp_path / "studies", ["meta_rcnn"])
    (tmp_path / "custom.toml").write_text('extends = "tiny"')
    monkeypatch.chdir(tmp_path)
    assert (
        fsodbench.plan_study("studies/study.toml", recipe="custom.toml", plugins=PLUGINS).name
        == "study-custom"
    )


def test_training_free_method_needs_no_schedule_in_its_recipe(tmp_path):
    (jobs,) = plan_recipe(tmp_path, INFERENCE_RECIPE, ["open_vocabulary"]).runs.values()
    assert [job.units for job in jobs.trainings] == [0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "tini"', r"custom\.toml.*`extends`.*'tini'; did you mean 'tiny'"),
        ('extends = "other.toml"', r"custom\.toml.*`extends`.*'other\.toml'; choose from demo"),
        ("extends = ", r"custom\.toml is not valid TOML"),
        ('extends = "tiny"\nbase.step = 1', r"'base\.step'; did you mean 'base\.steps'"),
        ('extends = "tiny"\nfinetun.steps = 1', "'finetun'; did you mean 'finetune'"),
        ('extends = "tiny"\nsteps = 1', "`steps` needs its section"),
        ('extends = "tiny"\ndetectors.rcn.base.steps = 1', "'rcn'; did you mean 'rcnn'"),
        ('extends = "tiny"\nfit = 1', r"`fit` must hold a table"),
        (INFERENCE_RECIPE, r"custom\.toml.* has no `?base"),
    ],
)
def test_invalid_recipe_file_is_rejected(tmp_path, text, message):
    with pytest.raises(StudyError, match=message):
        plan_recipe(tmp_path, text)


def test_recipe_file_with_the_name_of_a_built_in_recipe_is_rejected(tmp_path):
    with pytest.raises(StudyError, match=r"Rename .*laptop\.toml"):
        plan_recipe(tmp_path, 'extends = "tiny"', name="laptop.toml")


def test_missing_recipe_file_is_rejected(tmp_path):
    with pytest.raises(StudyError, match=r"absent\.toml does not exist"):
        plan_methods(tmp_path, ["meta_rcnn"], recipe="absent.toml")
