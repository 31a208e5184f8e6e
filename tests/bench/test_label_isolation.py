"""The labels that each stage receives, recorded where they enter the model."""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest
from runner_cases import NOVEL, edit_labels, read_files, read_job_records, run_study, write_scene_study

from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.jobs import tasks
from fsodbench.bench.planning.plan import plan_study
from fsodbench.data.datasets import open_dataset
from fsodbench.data.scenes import CLASSES

TILED = {"tile_px": 160, "tile_overlap": 0.4}


@pytest.fixture
def seen_objects(monkeypatch):
    """By stage name, the class, image file and scene coordinates of every target and support box."""
    objects = defaultdict(set)
    stage_names = []
    train_stage = tasks.train_stage
    iterate_batches = Loader.iterate_batches

    def record_object(class_name, image, box):
        offset = np.tile((image.window or (0, 0))[:2], 2)
        objects[stage_names[-1]].add((class_name, image.path.name, *np.round(box + offset, 1)))

    def record_stage(spec, *arguments):
        stage_names.append(spec.stage.name)
        return train_stage(spec, *arguments)

    def record_episode(episode, class_names):
        for query in episode.queries:
            scale = query.view.image.width / query.view.size[1]
            for label, box in zip(query.labels, query.boxes, strict=True):
                record_object(class_names[label], query.view.image, box * scale)
        supports = episode.supports
        labels = np.repeat(supports.labels, len(supports.crops) // len(supports.labels))
        for label, crop in zip(labels, supports.crops, strict=True):
            record_object(class_names[label], crop.image, np.array(crop.source))

    def record_batches(loader, episodes, steps, queries):
        for batch in iterate_batches(loader, episodes, steps, queries):
            record_episode(episodes[batch.step], batch.support.class_names)
            yield batch

    monkeypatch.setattr(tasks, "train_stage", record_stage)
    monkeypatch.setattr(Loader, "iterate_batches", record_batches)
    return objects


@pytest.mark.parametrize("tiles", [{}, TILED], ids=["untiled", "tiled"])
@pytest.mark.parametrize("other_objects", ["ignore", "background"])
def test_base_training_gets_no_novel_label_and_finetuning_gets_k_per_class(
    scene_data, tmp_path, seen_objects, tiles, other_objects
):
    stage = {"steps": 3, "batch": 8, "augment": {"flip": 0}}  # An epoch of the 24 images, or of 24 shots.
    settings = {"tiny": {"other_objects": other_objects, "base": stage, "finetune": stage}}
    run_study(write_scene_study(tmp_path, scene_data, dataset=tiles, settings=settings))

    assert {row[0] for row in seen_objects["base"]} == set(CLASSES) - set(NOVEL)
    assert Counter(row[0] for row in seen_objects["finetune"]) == dict.fromkeys(CLASSES, 2)
    train = open_dataset(scene_data).train
    for name, file, *box in seen_objects["base"] | seen_objects["finetune"]:
        objects = train.objects[train.get_object_rows([image.name for image in train.images].index(file))]
        is_inside = (objects.boxes[:, :2] - 0.1 <= box[:2]) & (objects.boxes[:, 2:] + 0.1 >= box[2:])
        assert train.classes.index(name) in objects.label[is_inside.all(axis=1)]


def test_base_key_is_independent_of_novel_labels(mutable_data, tmp_path):
    study = write_scene_study(tmp_path, mutable_data)
    (before,) = plan_study(study).runs.values()

    def shift_novel_boxes(annotations):
        for row in annotations:
            if CLASSES[row["category_id"] - 1] in NOVEL:
                row["bbox"] = [row["bbox"][0] / 2, row["bbox"][1] / 2, *row["bbox"][2:]]

    edit_labels(mutable_data, "train", shift_novel_boxes)
    (after,) = plan_study(study).runs.values()
    assert after.trainings[0].key == before.trainings[0].key
    assert after.last_training.key != before.last_training.key


def test_scrambled_test_labels_change_only_score_jobs(mutable_data, tmp_path, monkeypatch):
    def scramble_labels(annotations):
        rng = np.random.default_rng(0)
        for row in annotations:
            row.update(category_id=int(rng.integers(1, 13)), bbox=rng.integers(5, 100, 4).tolist())
        annotations += [annotations[0] | {"id": 1000 + i, "bbox": [i, 0, 9, 9]} for i in range(150)]

    study = write_scene_study(tmp_path, mutable_data, methods=["ffa", "xqsa"])
    snapshots = []
    for name in ("true", "scrambled"):
        monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / f"home-{name}"))
        run_study(study, tmp_path / name)
        keys = {key: record["kind"] for key, record in read_job_records(tmp_path / f"home-{name}").items()}
        snapshots.append((keys, read_files(tmp_path / name / "detections")))
        edit_labels(mutable_data, "test", scramble_labels)

    (keys, detections), (other_keys, other_detections) = snapshots
    assert {kind for _, kind in keys.items() ^ other_keys.items()} == {"score"}
    assert detections == other_detections
    assert all(len(pd.read_parquet(path)) for path in (tmp_path / "true" / "detections").iterdir())


def test_dev_scores_held_out_training_images_and_ignores_the_test_set(mutable_data, tmp_path):
    study = write_scene_study(tmp_path, mutable_data, shots=[1])
    plan, outcome = run_study(study, dev=True)
    trained, scored = (
        {image.name for image in subset.images} for subset in (plan.data.train, plan.data.test)
    )
    assert plan.name == "small-dev" and plan.protocol.dev and not outcome.failures
    assert trained.isdisjoint(scored)
    assert trained | scored == {path.name for path in (mutable_data / "train").iterdir()}

    edit_labels(mutable_data, "test", lambda annotations: annotations.pop())
    first, second = sorted((mutable_data / "test").iterdir())[:2]
    first.write_bytes(second.read_bytes())
    assert run_study(study, dev=True)[1].jobs_run == 0


@pytest.mark.parametrize("tiles", [{}, TILED], ids=["untiled", "tiled"])
def test_all_shots_includes_every_object_in_every_tile(scene_data, tmp_path, tiles):
    plan, outcome = run_study(write_scene_study(tmp_path, scene_data, dataset=tiles, shots=[1, "all"]))
    inputs = plan.data.splits["1"].train_inputs.objects
    labels = plan.data.splits["1"].build_shot_set("all", 0, None, "ignore").images.objects.label
    assert np.bincount(labels[labels >= 0]).tolist() == np.bincount(inputs.label[~inputs.crowd]).tolist()
    assert not outcome.failures
    assert pd.read_csv(outcome.folder / "scores.csv")["shots"].unique().tolist() == ["1", "all"]


def test_study_without_base_classes_has_no_base_job(scene_data, tmp_path):
    dataset = {"novel": NOVEL[:1], "base": []}
    study = write_scene_study(tmp_path, scene_data, dataset=dataset, methods=["ffa", "xqsa", "tfa"])
    plan, outcome = run_study(study)
    assert {job.kind for job in plan.list_jobs()} == {"finetune", "predict", "score"}
    scores = pd.read_csv(outcome.folder / "class_scores.csv")
    assert not outcome.failures
    assert set(scores["class"]) == {NOVEL[0]}
    assert set(scores["method"]) == {"ffa", "xqsa", "tfa"}
