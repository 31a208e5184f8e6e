"""`rescore` on a results directory and on detection files."""

import numpy as np
import pytest
from detection_cases import OVERALL, make_image_set, make_perfect_detections, make_results, sample_truth

import fsodbench
from fsodbench.analysis.rescoring import sample_episodes
from fsodbench.types import Detections, Objects


def test_rescoring_a_study_equals_running_it_under_that_rule(results, tmp_path, run_cli):
    results.write_table("scores", results.read_table("scores").query("seed == 0"))
    table = fsodbench.rescore(results.directory, ["good"]).query(OVERALL).set_index("convention")
    for name, expected_results in {
        "as scored": results,
        "rule: coco": make_results(tmp_path / "c", {"good": 0.9}, (0,), rule="coco"),
    }.items():
        assert table.value[name] == pytest.approx(
            expected_results.read_table("scores").query(OVERALL).value.iloc[0]
        )
    assert [name.startswith("error") for name in table.index] == list(~table.valid)
    assert (
        "images without detections dropped" in run_cli("rescore", results.directory, "--methods", "poor")[1]
    )


def test_conventions_match_closed_form_values():
    # Each class is in two images and detected in one. An empty image has a higher-scoring false positive.
    box = [0, 0, 50, 50]
    truth = make_image_set(Objects.of([0, 1, 0, 1], [0, 0, 1, 1], [box] * 4), ("a", "b"), images=3)
    detections = Detections.of([0, 2, 0, 2], [0, 0, 1, 1], [box] * 4, [0.5, 0.9, 0.5, 0.9])
    table = fsodbench.rescore_files(truth, detections, rule="voc").query("size == 'all' and metric == 'ap50'")
    value = table.set_index("convention").value
    assert value["as scored"] == 1 / 4
    assert value["error: images without detections dropped"] == 1 / 2
    assert value["episodic"] == pytest.approx(51 / 101)
    assert value["error: episodic, with images repeated and dropped"] == 1


def test_per_image_detection_limit_lowers_recall_in_dense_image():
    corners = np.arange(150.0)[:, None] * 20 + [0, 0, 10, 10]
    truth = make_image_set(Objects.of(0, np.arange(150) % 2, corners), ("a", "b"))
    table = fsodbench.rescore_files(truth, make_perfect_detections(truth), rule="voc").query(
        "size == 'all' and metric == 'ap50'"
    )
    value = table.set_index("convention").value
    assert (value["cap: 100 a class"], value["cap: 100 an image"]) == (1, pytest.approx(2 / 3))


def test_episodes_separate_groups_and_sample_images_containing_each_class():
    truth = sample_truth(np.random.default_rng(0), images=900, objects=1500, classes=tuple("abcdefgh"))
    tasks = list(sample_episodes(truth, [np.arange(5), np.arange(5, 8)]))
    assert len(tasks) == 10 * (2 + 1)
    for labels, images in tasks:
        assert len(set(labels)) == 3
        assert len({label < 5 for label in labels}) == 1
        for label, sampled in zip(labels, images.reshape(3, 100), strict=True):
            assert len(set(sampled) & set(truth.objects.image[truth.objects.label == label])) == 100
