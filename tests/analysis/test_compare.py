"""`compare` on a results directory and on detection files."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from detection_cases import (
    GROUPS,
    OVERALL,
    PROTOCOL,
    make_perfect_detections,
    make_results,
    sample_detections,
    sample_truth,
    write_coco_file,
)
from miniatures import write_test_file

import fsodbench
from fsodbench.analysis.compare import write_paired_differences
from fsodbench.analysis.metrics.scores import score_run
from fsodbench.analysis.summary import summarise
from fsodbench.types import Detections


def compare_overall(results, method, baseline):
    return fsodbench.compare(results.directory, method, baseline).query(OVERALL).iloc[0]


def test_verdicts_are_antisymmetric_and_match_the_summary(results):
    gain, loss, tie = (
        compare_overall(results, *pair) for pair in [("good", "poor"), ("poor", "good"), ("good", "twin")]
    )
    assert (gain.verdict, gain.seeds_won, gain.scope) == ("better", 4, "for these base models")
    assert (loss.verdict, loss.seeds_won, loss.high) == ("worse", 0, -gain.low)
    assert tie.verdict == "unresolved"
    means = summarise(results.read_table("scores")).query(OVERALL).set_index("method")["mean"]
    assert gain.difference == pytest.approx(means["good"] - means["poor"])
    assert (compare_overall(results, "good", "good")[["low", "high", "p_holm"]] == [0, 0, 1]).all()


def test_stored_variances_give_the_same_output_without_detections(results, run_cli):
    paired = (results.directory / "paired.csv").read_bytes()
    (results.directory / "paired.csv").unlink()
    expected_output = run_cli("compare", results.directory, "good", "poor", "--json")
    write_paired_differences(results)
    shutil.rmtree(results.directory / "detections")
    shutil.rmtree(results.directory / "truth")
    write_paired_differences(results)
    assert (results.directory / "paired.csv").read_bytes() == paired
    assert run_cli("compare", results.directory, "good", "poor", "--json") == expected_output
    assert "better for these base models" in run_cli("compare", results.directory, "good", "poor")[1]


def test_changed_scores_invalidate_stored_variances(results):
    shutil.rmtree(results.directory / "detections")
    results.write_table("scores", results.read_table("scores").query("method != 'good' or seed != 0"))
    row = compare_overall(results, "good", "poor")
    assert (row.seeds, row.scope) == (3, "for these base models and test images")


def test_units_are_base_trainings_when_there_are_several(tmp_path):
    row = compare_overall(make_results(tmp_path, {"a": 0.9, "b": 0.3}, range(4), base_seeds=2), "a", "b")
    assert (row.seeds, row.base_seeds, row.units, row.scope) == (4, 2, 2, "over base trainings")


def test_one_seed_or_low_object_count_is_unresolved(tmp_path, run_cli):
    single_seed = make_results(tmp_path / "one", {"a": 0.9, "b": 0.1}, (0,))
    assert np.isnan(compare_overall(single_seed, "a", "b").low)
    assert "needs a second seed" in run_cli("compare", single_seed.directory, "a", "b")[1]
    truth = sample_truth(np.random.default_rng(0), objects=20)
    assert set(fsodbench.compare_files(truth, make_perfect_detections(truth), Detections.of()).verdict) == {
        "unresolved"
    }


def test_different_protocols_are_not_ranked(results, tmp_path, run_cli):
    other = make_results(tmp_path / "other", {"b": 0.5}, (0, 1), rule="coco")
    status, _, stderr = run_cli("compare", results.directory, "good", "b", "--against", other.directory)
    assert status == 2
    assert "`rule` is 'voc07' against 'coco'" in stderr
    same = make_results(tmp_path / "same", {"b": 0.5}, (0, 1))
    assert set(fsodbench.compare(results.directory, "good", "b", against=same.directory).seeds) == {2}


def test_unknown_method_and_scoring_option_are_rejected(results, run_cli):
    assert "did you mean 'good'" in run_cli("compare", results.directory, "god", "poor")[2]
    assert "its own protocol" in run_cli("compare", results.directory, "good", "poor", "--rule", "voc")[2]


def test_file_difference_equals_difference_of_scores(tmp_path, run_cli):
    rng = np.random.default_rng(0)
    truth = sample_truth(rng)
    tables = truth.objects, sample_detections(rng, truth, 0.9), sample_detections(rng, truth, 0.5)
    files = [write_coco_file(tmp_path / f"{i}.json", truth, rows) for i, rows in enumerate(tables)]
    row = json.loads(run_cli("compare", *files, "--metric", "ap", "--json")[1])[0]
    expected = fsodbench.score(truth, tables[1])["ap"] - fsodbench.score(truth, tables[2])["ap"]
    assert 0 < row["low"] < row["difference"] == pytest.approx(expected)
    assert "better for these two detection files" in run_cli("compare", *files)[1]


def test_zero_shot_rows_are_compared_like_other_shot_counts(tmp_path, run_cli):
    results = make_results(tmp_path, {"a": 0.9, "b": 0.3}, (0, 1, 2), shots=(5, 0))
    write_paired_differences(results)
    shutil.rmtree(tmp_path / "detections")
    rows = fsodbench.compare(tmp_path, "a", "b").query(OVERALL)
    assert (rows.shots.tolist(), rows.seeds.tolist()) == ([0, 5], [3, 3])
    assert set(rows.scope) == {"for these base models"}
    means = summarise(fsodbench.load_results(tmp_path)).query(f"{OVERALL} and shots == 0")["mean"]
    assert rows.difference.iloc[0] == pytest.approx(means.iloc[0] - means.iloc[1])
    assert " 1 0 novel all " in " ".join(run_cli("compare", tmp_path, "a", "b")[1].split())


def test_identical_zero_shot_seeds_keep_the_test_image_variance(tmp_path):
    results = make_results(tmp_path, {"a": 0.7, "b": 0.7}, (0, 1, 2), shots=(0,))
    truth = results.read_truth("1")
    for run in results.list_runs():
        detections = results.read_detections(replace(run, seed=0))
        results.write_detections(run, detections)
        results.add_runs([(run, score_run(truth, detections, PROTOCOL, GROUPS))])
    row = compare_overall(results, "a", "b")
    assert row.unit_variance == pytest.approx(0) and row.image_variance > 0
    assert row.low < row.difference < row.high and row.verdict == "unresolved"


@pytest.mark.parametrize("command", ["import", "compare", "rescore"])
def test_commands_print_reader_notes(results, tmp_path, run_cli, command):
    truth = results.read_truth("1")
    truth_path = write_coco_file(tmp_path / "truth.json", truth, truth.objects)
    labels = write_test_file(tmp_path / "labels/001.txt", "0 0.5 0.5 0.1 0.1\n").parent
    arguments = {
        "import": (results.directory, labels, "--label", "x", "--shots", 5, "--seed", 0, "--overwrite"),
        "compare": (truth_path, labels, labels),
        "rescore": (truth_path, labels),
    }[command]
    notes = fsodbench.score(truth_path, labels)["notes"][:2]
    assert "no scores" in notes[0] and "numbered from 0" in notes[1]
    stdout = run_cli(command, *arguments)[1]
    status, json_output, stderr = run_cli(command, *arguments, "--json")
    assert status == 0 and json.loads(json_output)
    assert all(note in stdout and note in stderr for note in notes)
    assert command != "compare" or f"{labels}: {notes[0]}" in stdout
