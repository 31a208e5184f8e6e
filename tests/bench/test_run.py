"""Job sharing and invalidation, input validation, and failure isolation of `run`."""

import json
from collections import Counter

import pandas as pd
import pytest
import torch
from runner_cases import (
    count_jobs,
    count_jobs_on_shots,
    read_files,
    read_job_records,
    read_outputs,
    run_study,
    start_study_process,
    write_scene_study,
)

from fsodbench.bench.planning.plan import plan_study
from fsodbench.errors import UserError
from fsodbench.methods.backbones.trunk import Trunk
from fsodbench.methods.fcos.detector import FCOS
from fsodbench.methods.rcnn.detector import RCNN
from fsodbench.reports.study import StudyResults
from fsodbench.store import Store

PLUGIN = """
from fsodbench.methods.registry import Method, find_part, register, register_method

@register("fusion", "mine")
class Mine(find_part("fusion", "product")):
    pass

register_method(Method("mine", detector="rcnn", fusion="mine"))
"""


def count_job_kinds(home):
    return Counter(record["kind"] for record in read_job_records(home).values())


@pytest.fixture
def forward_counts(monkeypatch):
    """The number of forward passes for each frozen model and input."""
    forward_counts = Counter()
    forward = Trunk.forward

    def count_forward(trunk, member, pixels):
        forward_counts.update((trunk.members[member], x.numpy().tobytes()) for x in pixels)
        return forward(trunk, member, pixels)

    monkeypatch.setattr(Trunk, "forward", count_forward)
    return forward_counts


def test_base_training_and_frozen_features_are_shared(scene_data, tmp_path, home, forward_counts):
    run_study(
        write_scene_study(tmp_path, scene_data, methods=["meta_rcnn", "frw"], shots=[1, 2], seeds=[0, 1])
    )
    assert count_job_kinds(home) == {"base": 2, "finetune": 8, "predict": 8, "score": 8}
    assert set(forward_counts.values()) == {1}


def test_second_frozen_model_reuses_features_of_the_first(scene_data, tmp_path, forward_counts):
    both = {"name": "tfa", "label": "both", "settings": {"backbone": {"detail_model": "test_resnet"}}}
    run_study(write_scene_study(tmp_path, scene_data, methods=["tfa", both]))
    assert len({member for member, _ in forward_counts}) == 2
    assert set(forward_counts.values()) == {1}


def test_repeated_run_executes_only_missing_jobs(scene_data, tmp_path):
    study = write_scene_study(tmp_path, scene_data)
    plan, outcome = run_study(study)
    (run_jobs,) = plan.runs.values()
    assert outcome.jobs_run == len(run_jobs.scored)
    before = read_files(tmp_path / "out")
    assert run_study(study)[1].jobs_run == 0
    assert read_files(tmp_path / "out") == before
    assert run_study(study, tmp_path / "second-out")[1].jobs_run == 0
    assert read_files(tmp_path / "second-out") == before
    assert run_study(study, seeds=[0, 1])[1].jobs_run == count_jobs_on_shots(run_jobs)


def test_results_do_not_depend_on_workers_or_the_cache(scene_data, tmp_path, monkeypatch):
    study = write_scene_study(tmp_path, scene_data, methods=["ffa", "xqsa"])
    run_study(study, tmp_path / "two", workers=2)
    monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / "other"))
    monkeypatch.setenv("FSODBENCH_CACHE_GB", "0")
    run_study(study, tmp_path / "one")
    assert read_files(tmp_path / "one") == read_files(tmp_path / "two")
    assert not (tmp_path / "other" / "features").exists()


def test_grid_variants_share_jobs_with_equal_settings(scene_data, tmp_path, home):
    grid = {"name": "ffa", "grid": {"aggregator.queries_per_class": [1, 2], "finetune.lr": [0.001, 0.002]}}
    study = write_scene_study(tmp_path, scene_data, methods=[grid])
    run_study(study, methods=["ffa[queries_per_class=2,lr=0.001]"])
    assert count_job_kinds(home) == {"base": 1, "finetune": 1, "predict": 1, "score": 1}
    run_study(study, methods=["ffa"])
    assert count_job_kinds(home) == {"base": 2, "finetune": 4, "predict": 4, "score": 4}
    assert pd.read_csv(tmp_path / "out" / "scores.csv")["method"].nunique() == 4


@pytest.mark.parametrize("method", ["meta_rcnn", "frw"])
@pytest.mark.parametrize(("setting", "values"), [("nms_iou", [0.1, 0.9]), ("score_threshold", [0.001, 0.9])])
def test_grid_over_inference_setting_shares_all_trainings(
    scene_data, tmp_path, home, method, setting, values
):
    run_study(write_scene_study(tmp_path, scene_data, methods=[method]))
    grid = {"name": method, "grid": {f"detector.{setting}": values}}
    run_study(write_scene_study(tmp_path, scene_data, methods=[grid]), tmp_path / "grid")
    assert count_job_kinds(home) == {"base": 1, "finetune": 1, "predict": 3, "score": 3}
    first, second = read_files(tmp_path / "grid" / "detections").values()
    assert first != second


@pytest.mark.parametrize(
    ("setting", "values", "finetune_count"),
    [("transfer", [True, False], 2), ("shots", ["weighted", "mean"], 1)],
)
def test_ffa_ablation_shares_earlier_trainings(scene_data, tmp_path, home, setting, values, finetune_count):
    grid = {"name": "ffa", "grid": {f"aggregator.{setting}": values}}
    run_study(write_scene_study(tmp_path, scene_data, methods=[grid], shots=[2]))
    assert count_job_kinds(home) == {"base": 1, "finetune": finetune_count, "predict": 2, "score": 2}
    first, second = read_files(tmp_path / "out" / "detections").values()
    assert first != second


def test_scores_only_omits_cost_and_attention_jobs(scene_data, tmp_path):
    study = write_scene_study(tmp_path, scene_data)
    default_jobs, scored_jobs = (
        {job.key: job.kind for job in plan_study(study, scores_only=scores_only).list_jobs()}
        for scores_only in (False, True)
    )
    assert {kind for _, kind in default_jobs.items() ^ scored_jobs.items()} == {"cost", "attention"}


def test_recipe_file_is_resolved_relative_to_the_study(scene_data, tmp_path):
    (tmp_path / "short.toml").write_text('extends = "tiny"\nbase.steps = 1\n')
    settings = {"short": {"finetune": {"steps": 2}}}
    plan = plan_study(write_scene_study(tmp_path, scene_data, recipe="short.toml", settings=settings))
    (run_jobs,) = plan.runs.values()
    assert [job.units for job in run_jobs.trainings] == [1, 2]
    assert (plan.name, plan.protocol.recipe) == ("small", "short")


def test_shot_seeds_are_assigned_to_base_seeds_round_robin(scene_data, tmp_path):
    plan = plan_study(write_scene_study(tmp_path, scene_data, seeds=[0, 1, 2, 3], base_seeds=[5, 6]))
    assert [run.base_seed for run in plan.runs] == [5, 6, 5, 6]
    assert len({run_jobs.trainings[0].key for run_jobs in plan.runs.values()}) == 2


def test_change_invalidates_only_dependent_job_keys(mutable_data, tmp_path, monkeypatch):
    def compute_keys(**overrides):
        (run_jobs,) = plan_study(write_scene_study(tmp_path, mutable_data, **overrides)).runs.values()
        return {job.kind: job.key for job in run_jobs.scored}

    def find_first_changed_job(**overrides):
        changed = [kind for kind, key in compute_keys(**overrides).items() if key != before[kind]]
        assert changed == list(before)[len(before) - len(changed) :]
        return changed[0] if changed else None

    before = compute_keys()
    assert find_first_changed_job(title="Another title", seeds=[0]) is None
    assert find_first_changed_job(scoring={"rule": "voc07"}) == "score"
    assert find_first_changed_job(settings={"tiny": {"finetune": {"lr": 0.1}}}) == "finetune"
    assert find_first_changed_job(settings={"tiny": {"base": {"lr": 0.1}}}) == "base"
    with monkeypatch.context() as patch:
        patch.setattr(RCNN, "revision", RCNN.revision + 1)
        assert find_first_changed_job() == "base"
    mutable_data = mutable_data.rename(tmp_path / "moved")
    assert find_first_changed_job() is None
    for subset, kind in (("test", "predict"), ("train", "base")):
        for path in (mutable_data / subset).iterdir():
            path.write_bytes(path.read_bytes() + b"\0")
        assert find_first_changed_job() == kind


def test_edited_plugin_is_retrained(scene_data, tmp_path):
    study = write_scene_study(tmp_path, scene_data, methods=["mine"])
    plugin = tmp_path / "mine.py"
    job_count = count_jobs(write_scene_study(tmp_path, scene_data, "built_in"))
    edits = [("", job_count), ("", 0), ("# A comment.\n", 0), ("EDITED = True\n", job_count)]
    for suffix, expected_count in edits:
        plugin.write_text(PLUGIN + suffix)
        # A child process leaves this process's registry unchanged.
        process = start_study_process(study, plugins=[plugin])
        process.join()
        assert process.jobs_run.value == expected_count


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        ({}, ["--data", "nowhere"], "There is no dataset at nowhere"),
        ({"seed": [0]}, [], "Unknown key 'seed'; did you mean 'seeds'?"),
        ({"methods": ["ffaa"]}, [], "Unknown method 'ffaa'; did you mean 'ffa'?"),
        ({}, ["--methods", "xqas"], "Unknown method 'xqas'; did you mean 'xqsa'?"),
        ({"settings": {"tiny": {"base": {"step": 1}}}}, [], "did you mean 'base.steps'?"),
        ({"settings": {"tiny": {"backbone": {"weights": "w.pt"}}}}, [], "there is no file w.pt"),
        ({"shots": [1, 500]}, [], "but 500 shots were requested"),
        ({}, ["--shots", "0"], "`shots` cannot hold 0: meta_rcnn needs"),
        ({}, ["--seeds", "1,1"], "`seeds` holds 1 more than once"),
        ({}, ["--threads", "0"], "--threads must be at least 1"),
        ({}, ["--ranks", "3"], "base batch of 2 cannot be divided among 3 ranks"),
        ({}, ["--sbatch", "time=5"], "--sbatch needs --slurm"),
        ({}, ["--slurm", "--sbatch", "array=1-9"], "sets sbatch's --array itself"),
        ({}, ["--device", "tpu"], "There is no device 'tpu'"),
    ],
)
def test_invalid_input_is_rejected_before_training(
    scene_data, tmp_path, home, run_cli, overrides, arguments, message
):
    study = write_scene_study(tmp_path, scene_data, **overrides)
    status, out, error = run_cli("run", study, "--out", tmp_path / "out", "--workers", 1, *arguments)
    assert (status, out) == (2, "")
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "out").exists() and not (home / "work").exists()


def test_offline_weight_download_prints_one_error(scene_data, tmp_path, home, run_cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    settings = {"tiny": {"backbone": {"weights": "pretrained"}}}
    study = write_scene_study(tmp_path, scene_data, settings=settings, methods=["ffa", "xqsa"])
    status, _, error = run_cli("run", study, "--out", tmp_path / "out", "--workers", 1)
    assert status == 2 and error.count("\n") == 1
    assert "test_resnet" in error and "network" in error
    assert not (tmp_path / "out").exists() and not (home / "work").exists()


def test_excluded_images_are_reported_before_training(mutable_data, tmp_path, run_cli, skip_profiling):
    corrupt_path = mutable_data / "test" / "test_000001.jpg"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:2000])
    status, _, error = run_cli("run", write_scene_study(tmp_path, mutable_data), "--workers", 1)
    assert status == 0
    assert error.index(corrupt_path.name) < error.index("base meta_rcnn")


def test_non_finite_loss_fails_only_dependent_jobs(
    scene_data, tmp_path, run_cli, skip_profiling, monkeypatch
):
    loss = FCOS.loss
    study = write_scene_study(tmp_path, scene_data, methods=["meta_rcnn", "frw"], seeds=[0, 1])
    (run_jobs,) = plan_study(study, methods=["frw"], seeds=[1]).runs.values()
    spec = run_jobs.last_training.task.spec
    second = spec.create_episodes(spec.data)[1].queries

    def compute_nan_loss(model, batch):
        terms = loss(model, batch)
        return terms | {"box": terms["box"] * torch.nan} if batch.targets[0].seed == second[0].seed else terms

    with monkeypatch.context() as patch:
        patch.setattr(FCOS, "loss", compute_nan_loss)
        status, out, error = run_cli("run", study, "--workers", 1, "--json")
    names = ", ".join(query.view.image.name for query in second)
    assert status == 1
    assert error.count(f"The loss (box) is not finite at step 2, on {names}.") == 1
    assert list(json.loads(out)["failures"]) == [run_jobs.last_training.name]
    assert (
        "TrainingError"
        in (Store().get_work_directory(run_jobs.last_training.key) / "traceback.txt").read_text()
    )
    assert StudyResults(tmp_path / "runs" / "small").missing_seeds == {("frw", ("1", 2)): [1]}
    (study_status,) = json.loads(run_cli("status", "small", "--json")[1])
    assert study_status["jobs"]["finetune"] == {
        "done": 3,
        "running": 0,
        "failed": 1,
        "blocked": 0,
        "waiting": 0,
    }
    assert study_status["jobs"]["score"]["blocked"] == 1
    assert names in run_cli("status", study)[1]

    status, out, _ = run_cli("run", study, "--workers", 1, "--json")
    assert (status, json.loads(out)["jobs_run"]) == (0, count_jobs_on_shots(run_jobs))
    assert len(read_outputs(tmp_path / "runs" / "small")) == 5


def test_non_finite_features_are_reported_and_not_cached(scene_data, tmp_path, home, monkeypatch):
    forward = Trunk.forward
    monkeypatch.setattr(Trunk, "forward", lambda *arguments: [x * torch.inf for x in forward(*arguments)])
    with pytest.raises(UserError, match=r"frozen features of train_\d+\.jpg are not finite"):
        run_study(write_scene_study(tmp_path, scene_data))
    assert not list(home.glob("features/*/*"))


def test_non_finite_features_fail_the_job_without_a_cache(scene_data, tmp_path, monkeypatch):
    monkeypatch.setenv("FSODBENCH_CACHE_GB", "0")
    forward = Trunk.forward
    monkeypatch.setattr(Trunk, "forward", lambda *arguments: [x * torch.inf for x in forward(*arguments)])
    _, outcome = run_study(write_scene_study(tmp_path, scene_data))
    assert outcome.failures
    assert all("The frozen features of" in str(failure) for failure in outcome.failures.values())


def test_losses_are_written_to_tensorboard(scene_data, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    study = write_scene_study(tmp_path, scene_data, steps=(5, 2))
    for _ in range(2):  # As they are trained, and then from the store.
        plan, _ = run_study(study, tensorboard=True)
        (run_jobs,) = plan.runs.values()
        directories = sorted((tmp_path / "out" / "tensorboard").iterdir())
        for job, directory in zip(run_jobs.trainings, directories, strict=True):
            events = reader.EventAccumulator(str(directory)).Reload().Scalars(f"loss/{job.kind}")
            losses = json.loads((Store().get_job_directory(job.key) / "losses.json").read_bytes())
            assert [(event.step, event.value) for event in events] == list(enumerate(losses, start=1))
