"""Mining as a job: the labels that it receives, its inputs, and resumption after an interrupt."""

import json

import pytest
from runner_cases import NOVEL, edit_labels, interrupt_at_call, read_outputs, run_study, write_scene_study

from fsodbench.bench.engine import stages
from fsodbench.bench.engine.inputs.reading import InputReader
from fsodbench.bench.jobs.job import CHECKPOINT, run_job
from fsodbench.bench.jobs.tasks import LOSSES
from fsodbench.bench.planning.plan import plan_study
from fsodbench.data.scenes import CLASSES
from fsodbench.store import Store

MINING = {"steps": 4, "sure": 0.02, "unsure": 0.01}  # A tiny model gives only low scores.


def write_mining_study(directory, data, **keys):
    return write_scene_study(
        directory, data, shots=[1], settings={"tiny": {"finetune": {"mining": MINING}}}, **keys
    )


@pytest.mark.parametrize("method", ["tfa", "ffa", "xqsa"])
def test_mined_model_is_independent_of_unused_novel_labels(mutable_data, tmp_path, monkeypatch, method):
    study = write_mining_study(tmp_path, mutable_data, methods=[method])
    mined_sets = []
    build_mined_set = stages.build_mined_set
    monkeypatch.setattr(
        stages,
        "build_mined_set",
        lambda *arguments: mined_sets.append(build_mined_set(*arguments)) or mined_sets[-1],
    )
    plan, outcome = run_study(study, tmp_path / "labelled")
    assert not outcome.failures
    set_count = len(mined_sets)
    # Precomputation builds a set without detections first.
    labels = mined_sets[-1].images.objects.label[mined_sets[-1].images.objects.difficult]
    assert (labels >= len(CLASSES) - len(NOVEL)).any()

    shot_image_ids = {
        image.id for image in plan.data.splits["1"].build_shot_set(1, 0, None, "ignore").images.images
    }

    def remove_unused_novel_labels(annotations):
        kept = [
            row
            for row in annotations
            if CLASSES[row["category_id"] - 1] not in NOVEL or row["image_id"] in shot_image_ids
        ]
        assert len(kept) < len(annotations)
        annotations[:] = kept

    edit_labels(mutable_data, "train", remove_unused_novel_labels)
    monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / "other-home"))
    run_study(study, tmp_path / "removed")
    assert len(mined_sets) > set_count and read_outputs(tmp_path / "removed") == read_outputs(
        tmp_path / "labelled"
    )


def test_mining_is_a_separate_job_after_shared_finetuning(scene_data, tmp_path, home):
    methods = ["ffa", {"name": "ffa", "label": "mined", "settings": {"finetune": {"mining": MINING}}}]
    plan, _ = run_study(write_scene_study(tmp_path, scene_data, shots=[1], methods=methods))
    plain, mined = plan.runs.values()
    *shared_jobs, mining_job = mined.trainings
    assert [job.key for job in shared_jobs] == [job.key for job in plain.trainings]
    assert mined.predict.parents == (mining_job.key,)
    losses = json.loads((Store(home).get_job_directory(mining_job.key) / LOSSES).read_bytes())
    assert len(losses) == mining_job.units == MINING["steps"]


def test_mining_task_lists_every_view_that_it_loads(scene_data, tmp_path, monkeypatch):
    plan = plan_study(write_mining_study(tmp_path, scene_data), precision="fp32")
    (run_jobs,) = plan.runs.values()
    *parent_jobs, mining_job = run_jobs.trainings
    for job in parent_jobs:
        assert run_job(job, Store(), plan.runtime) == ("done", "")
    loaded_views = set()
    read_images = InputReader.read_images

    def record_views(reader, views, *arguments):
        loaded_views.update(views)
        return read_images(reader, views, *arguments)

    monkeypatch.setattr(InputReader, "read_images", record_views)
    assert run_job(mining_job, Store(), plan.runtime) == ("done", "")
    assert {view.flips[0] for view in loaded_views} == {False, True}
    assert loaded_views <= set(mining_job.task.list_inputs())


def test_interrupted_mining_resumes_with_equal_results(scene_data, tmp_path, monkeypatch):
    study = write_mining_study(tmp_path, scene_data)
    (run_jobs,) = run_study(study, tmp_path / "uninterrupted")[0].runs.values()
    monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / "other-home"))
    monkeypatch.setenv("FSODBENCH_CHECKPOINT_SECONDS", "0")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_call(patch, 3 + 3 + 3)
        run_study(study, tmp_path / "resumed")
    assert (Store().get_work_directory(run_jobs.last_training.key) / CHECKPOINT).exists()
    run_study(study, tmp_path / "resumed")
    assert read_outputs(tmp_path / "resumed") == read_outputs(tmp_path / "uninterrupted")
