"""Published shots: CD-FSOD's shot files, short lists, and studies in which every class is novel."""

import json
import shutil

import pytest
from cross_domain_cases import BOXES, CLASSES, LABELS, make_study, write_coco_file, write_target
from runner_cases import run_study
from small_datasets import list_objects

from fsodbench.analysis.storage.results import Results
from fsodbench.bench.planning.plan import plan_study
from fsodbench.bench.results.shot_exports import describe_shot_counts, has_fixed_shots
from fsodbench.data.datasets import open_dataset
from fsodbench.data.sampling.shot_lists import import_shots
from fsodbench.errors import DataError, StudyError
from fsodbench.reports.study import StudyResults


@pytest.fixture
def target(tmp_path):
    return write_target(tmp_path / "target")


def list_labels(images):
    names = (images.images[index].name for index in images.objects.image)
    return sorted(zip(names, list_objects(images), strict=True))


def list_expected_labels(stem):
    return sorted(
        (name, (label, BOXES[index])) for name, labels in LABELS[stem].items() for label, index in labels
    )


@pytest.mark.parametrize("keys", [{}, {"shot_lists": "annotations"}])
def test_each_run_reads_exactly_its_shot_file(target, keys):
    plan = plan_study(make_study(dataset={"name": "target", "novel": "all"} | keys), target)
    assert len(plan.runs) == 4
    for run, run_jobs in plan.runs.items():
        (training,) = run_jobs.trainings
        spec = training.task.spec
        assert list_labels(spec.data.images) == list_expected_labels(f"{run.shots}_shot")
        assert spec.data.is_partly_labelled
        assert {image.path.parent.name for image in spec.data.images.images} == {"train"}
        assert spec.base.images.images == spec.data.images.images  # Calibration reads no other image.
    assert plan.data.splits["1"].split.novel == CLASSES
    assert list_labels(plan.data.test) == list_expected_labels("test")
    assert len({run_jobs.score.key for run_jobs in plan.runs.values()}) == 4


def test_full_training_labels_are_withheld_from_shot_files(target):
    write_coco_file(target / "annotations/train.json", {"0.jpg": [("crab", 0), ("kelp", 1), ("kelp", 2)]})
    study = make_study(shots=[1], seeds=[0])
    (sampled,) = plan_study(study, target).runs.values()
    assert not sampled.inference.shots.is_partly_labelled
    (listed,) = plan_study(study, target, shot_lists=target / "annotations").runs.values()
    assert list_labels(listed.inference.shots.images) == list_expected_labels("1_shot")


def test_test_boxes_are_not_clipped(target):
    path = target / "annotations/test.json"
    document = json.loads(path.read_text())
    document["annotations"][0]["bbox"] = [60, 50, 45, 35]
    path.write_text(json.dumps(document))
    assert plan_study(make_study(), target).data.test.objects.boxes[0].tolist() == [60, 50, 105, 85]


def test_excluded_test_annotation_is_reported(target):
    path = target / "annotations/test.json"
    document = json.loads(path.read_text())
    document["annotations"][0]["bbox"] = [60, 50, 45, 35]
    document["annotations"][1]["category_id"] = 99
    path.write_text(json.dumps(document))
    (problem,) = plan_study(make_study(methods=[]), target).data.problems
    assert problem.data_dropped and "unknown `category_id` 99" in problem.message


def test_duplicate_of_a_test_image_is_kept_and_noted(target):
    shutil.copy(target / "test/1.jpg", target / "train/2.jpg")
    plan = plan_study(make_study(shots=[3], seeds=[0]), target)
    (run_jobs,) = plan.runs.values()
    assert list_labels(run_jobs.inference.shots.images) == list_expected_labels("3_shot")
    (note,) = plan.data.notes
    assert "3_shot.json" in note and "duplicate" in note


def test_missing_shot_file_names_the_available_counts(target):
    with pytest.raises(DataError, match=r"no 5-shot file; it has files for 1.* 3 shots"):
        plan_study(make_study(shots=[5]), target)


def test_test_file_is_not_a_shot_list(target):
    train = open_dataset(target, train="1_shot").train
    assert import_shots(train, target / "annotations", CLASSES, 1, seed=0).tolist() == [0, 1]
    with pytest.raises(DataError, match="no 2-shot lists"):
        import_shots(train, target / "annotations", CLASSES, 2, seed=0)


def test_report_states_fixed_shots_and_short_classes(target, tmp_path):
    _, outcome = run_study(make_study(shots=[3]), tmp_path / "out", data=target)
    assert not outcome.failures
    assert Results(outcome.folder).info.notes == ("In the 3-shot setting, kelp has 2.",)
    assert "variation of training only" in StudyResults(outcome.folder).format_footer()
    first, second = (path.read_bytes() for path in outcome.folder.glob("shots/*.json"))
    assert first == second and len(json.loads(first)["annotations"]) == 5


def test_short_image_list_needs_allow_fewer_shots(target, tmp_path):
    (lists := tmp_path / "lists").mkdir()
    (lists / "box_2shot_crab_train.txt").write_text("2.jpg\n3.jpg\n")
    (lists / "box_2shot_kelp_train.txt").write_text("3.jpg\n")
    dataset = {"name": "target", "novel": "all", "train": "3_shot"}
    study = make_study(shots=[2], seeds=list(range(6)), dataset=dataset)
    with pytest.raises(DataError, match="allow_fewer_shots"):
        plan_study(study, target, shot_lists=lists)
    plan = plan_study(study | {"dataset": dataset | {"allow_fewer_shots": True}}, target, shot_lists=lists)
    assert describe_shot_counts(plan) == ["In the 2-shot setting, kelp has 1."]
    assert not has_fixed_shots(plan)  # Each seed selects two of the three listed crabs.
    assert plan.protocol.shot_source == "lists in lists"


def test_partly_labelled_changes_the_job_key(scene_data):
    def plan_run(**keys):
        dataset = {"name": "scenes", "novel": "all"} | keys
        (run_jobs,) = plan_study(make_study(shots=[1], seeds=[0], dataset=dataset), scene_data).runs.values()
        return run_jobs

    complete, partial = plan_run(), plan_run(partly_labelled=True)
    assert partial.inference.shots.is_partly_labelled and not complete.inference.shots.is_partly_labelled
    assert partial.last_training.key != complete.last_training.key


def test_dict_study_is_validated_and_named(target):
    assert plan_study(make_study(name="mine"), target, recipe="tiny").name == "mine"
    with pytest.raises(StudyError, match="did you mean 'shots'"):
        plan_study(make_study(shot=[1]), target)
    with pytest.raises(StudyError, match="valid directory name"):
        plan_study(make_study(name="../mine"), target)


@pytest.mark.slow
def test_published_protocols_have_their_published_counts(get_shared_path):
    options = {"recipe": "tiny", "methods": ["tfa"], "seeds": [0]}
    plan = plan_study("cd-fsod", get_shared_path("data/cd_fsod"), dataset="clipart1k", **options)
    shot_sets = [run_jobs.inference.shots.images for run_jobs in plan.runs.values()]
    assert [(len(images.images), len(images.objects)) for images in shot_sets] == [
        (20, 20),
        (92, 100),
        (171, 197),
    ]
    assert (len(plan.data.test.images), len(plan.data.test.objects)) == (500, 1526)
    lists = get_shared_path("data/fewshot_splits/sae_fsdet/few_shot_ann/vhr10")
    plan = plan_study("nwpu-sae", get_shared_path("data/nwpu_vhr10"), shot_lists=lists, **options)
    assert (plan.protocol.test_count, plan.protocol.rule) == (163, "voc07")
    assert describe_shot_counts(plan) == ["In the 20-shot setting, storage tank has 16."]
