import json
import shutil

import pytest
from miniatures import write_test_file
from PIL import Image, ImageEnhance
from small_datasets import OBJECTS, make_image, write_single_image_dataset

from fsodbench.data import check
from fsodbench.data.check import check_dataset


def test_report_counts_objects_by_class_and_size(run_cli, tmp_path):
    objects = [*OBJECTS, ("ship", (0, 0, 4, 4)), ("ship", (0, 0, 4, 4)), ("ship", (5, 5, 5, 9))]
    write_single_image_dataset("voc", tmp_path / "set", objects)
    status, output, _ = run_cli("data", "check", tmp_path / "set", "--json", "--image-size", 150)
    report = json.loads(output)
    assert (status, report["format"], report["images"], report["objects"]) == (0, "voc", 1, 4)
    assert report["classes"] == {"airplane": 1, "ship": 3}
    assert (report["sizes"]["small"], report["too_small"]) == (
        {"airplane": 0, "ship": 3},
        {"airplane": 0, "ship": 2},
    )
    assert [(problem["file"], problem["line"]) for problem in report["problems"]] == [
        ("Annotations/a.xml", 6),
        ("Annotations/a.xml", 5),
    ]
    assert Image.open(report["contact_sheet"]).width > 100
    status, output, _ = run_cli("data", "check", tmp_path / "set")
    assert status == 0 and "Annotations/a.xml:6: 'ship' in a.jpg" in output


def test_problem_files_are_relative_when_path_has_parent_components(tmp_path):
    write_single_image_dataset("voc", tmp_path, [*OBJECTS, ("ship", (5, 5, 5, 9))])
    (problem,) = check_dataset(tmp_path / "images/..").problems
    assert problem.file == "Annotations/a.xml"


def test_invalid_path_exits_2_with_one_error_line(run_cli, tmp_path):
    write_single_image_dataset("voc", tmp_path)
    image = (tmp_path / "images/a.jpg").read_bytes()
    for arguments in ([tmp_path / "absent"], [tmp_path, "--sheet", tmp_path / "images/a.jpg"]):
        status, output, error = run_cli("data", "check", *arguments)
        assert (status, output, error.count("\n")) == (2, "", 1)
    assert (tmp_path / "images/a.jpg").read_bytes() == image


@pytest.fixture
def dataset_with_leaks(tmp_path):
    for stem in "abc":
        write_single_image_dataset("yolo", tmp_path / "train", stem=stem)
    for stem in ("copy", "resaved", "shifted", "new"):
        write_single_image_dataset("yolo", tmp_path / "val", stem=stem)
    shutil.copy(tmp_path / "train/images/a.jpg", tmp_path / "val/images/copy.jpg")
    write_test_file(tmp_path / "train/images/b.jpg", make_image("b"))
    write_test_file(
        tmp_path / "val/images/resaved.jpg", ImageEnhance.Brightness(make_image("b", (200, 160))).enhance(0.7)
    )
    write_test_file(tmp_path / "train/images/c.jpg", make_image("c", (125, 100)).crop((0, 0, 100, 80)))
    write_test_file(tmp_path / "val/images/shifted.jpg", make_image("c", (125, 100)).crop((25, 20, 125, 100)))
    return tmp_path


def test_report_lists_duplicates_and_near_duplicates_across_splits(dataset_with_leaks):
    messages = {
        problem.file.split("/")[-1]: problem.message for problem in check_dataset(dataset_with_leaks).problems
    }
    assert sorted(messages) == ["a.jpg", "resaved.jpg", "shifted.jpg"]
    assert "duplicate of the test image copy.jpg; excluded from training" in messages["a.jpg"]
    assert "near-duplicate of b.jpg" in messages["resaved.jpg"] and "c.jpg" in messages["shifted.jpg"]


def test_large_dataset_is_decoded_only_with_thorough(dataset_with_leaks, monkeypatch):
    monkeypatch.setattr(check, "MAX_DECODED_IMAGES", 3)
    quick, thorough = check_dataset(dataset_with_leaks), check_dataset(dataset_with_leaks, thorough=True)
    assert [(report.decoded, len(report.problems)) for report in (quick, thorough)] == [(False, 1), (True, 3)]


def test_known_near_duplicates_in_nwpu_and_bccd_are_detected(get_shared_path):
    nwpu = check_dataset(get_shared_path("data/nwpu_vhr10")).problems
    assert [(problem.file[-7:], problem.message.split()[7]) for problem in nwpu] == [
        ("286.jpg", "073.jpg"),
        ("477.jpg", "617.jpg"),
    ]
    assert any(
        problem.file.endswith("00019.jpg") for problem in check_dataset(get_shared_path("data/bccd")).problems
    )
