"""The plug-in template, from its file to the tables, and the maps of a chosen image and point."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from method_cases import isolate_registry
from miniatures import write_miniature
from PIL import Image
from tiny import write_study

import fsodbench
from fsodbench.bench.attention.extractor import align_grid, compute_coverage
from fsodbench.errors import StudyError
from fsodbench.methods.registry import find_part, get_methods, get_revision, load_plugin

TEMPLATE = Path(__file__).parents[2] / "methods" / "template.py"
PLUGINS = {"cosine_gate": TEMPLATE, "lookup": Path(__file__).parents[1] / "lookup_plugin.py"}
DATASET = {"name": "voc", "path": "voc", "novel": ["bird"], "base": ["cat", "dog"]}


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugins")
    write_miniature("voc", directory / "voc")
    write_study(directory / "study.toml", dataset=DATASET, methods=["ffa", "xqsa"])
    return directory


@pytest.fixture(autouse=True)
def home(study_directory, monkeypatch):
    """These tests share one store, so its models are trained once."""
    monkeypatch.setenv("FSODBENCH_HOME", str(study_directory / "home"))
    monkeypatch.chdir(study_directory)
    with isolate_registry():
        yield


@pytest.fixture
def results_directory(run_cli, study_directory):
    if not (study_directory / "runs/study/index.html").exists():
        options = [
            "--methods",
            "ffa,xqsa,cosine_gate,lookup",
            *(f"--plugin={path}" for path in PLUGINS.values()),
        ]
        status, _, errors = run_cli("run", "study.toml", *options, "--workers", 1, "--threads", 1)
        assert status == 0, errors
    return study_directory / "runs/study"


def assert_reported(results_directory, method):
    for table in ("scores.csv", "cost.csv", "map_scores.csv", "heatmaps/maps.csv"):
        assert method in set(pd.read_csv(results_directory / table)["method"])
    assert "attention" in set(
        pd.read_csv(results_directory / "heatmaps/maps.csv").query("method == @method")["kind"]
    )
    assert method in (results_directory / "tables/cost.md").read_text()
    assert method in (results_directory / "index.html").read_text()


def test_template_passes_check_method(run_cli):
    status, output, _ = run_cli("check-method", "cosine_gate", "--plugin", TEMPLATE, "--json")
    assert (status, json.loads(output)["failures"]) == (0, {})


def test_check_method_reports_the_violated_invariant(run_cli, tmp_path):
    (faulty := tmp_path / "mine.py").write_text(
        TEMPLATE.read_text().replace("x.mean(dim=(1, 3, 4))", "x[:, 0].mean(dim=(2, 3))")
    )
    status, output, _ = run_cli("check-method", "cosine_gate", "--plugin", faulty)
    assert status == 1
    assert "The order of the shots changes" in output


@pytest.mark.parametrize("method", PLUGINS)
def test_plugin_appears_in_tables_profile_and_heatmaps(run_cli, results_directory, method):
    assert len(PLUGINS[method].read_text().splitlines()) < 60
    assert_reported(results_directory, method)
    options = ["--recipe=tiny", "--classes=2", "--shots=1", "--repeats=1"]
    _, output, _ = run_cli("profile", "--method", method, "--plugin", PLUGINS[method], *options, "--json")
    assert json.loads(output)["parts"]["aggregator"]["gmacs"] > 0


def test_entry_point_method_runs_without_the_plugin_option(study_directory, tmp_path):
    record = tmp_path / "my_method-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: my-method\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[fsodbench.methods]\ncosine_gate = my_method\n")
    shutil.copy(TEMPLATE, tmp_path / "my_method.py")
    study = write_study(
        study_directory / "installed.toml", dataset=DATASET, methods=["cosine_gate"], seeds=[1]
    )

    def run_command(*arguments):
        command = [sys.executable, "-m", "fsodbench", *arguments]
        paths = {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, env=os.environ | paths, text=True, stdout=subprocess.PIPE, check=True)

    assert "cosine_gate" in run_command("list", "methods").stdout
    run_command("run", study, "--workers", "1", "--threads", "1")
    assert_reported(study_directory / "runs/installed", "cosine_gate")


def test_reloading_an_edited_plugin_changes_its_revision(tmp_path):
    load_plugin(plugin := Path(shutil.copy(TEMPLATE, tmp_path)))
    before = get_revision(part := find_part("aggregator", "cosine_gate"))
    plugin.write_text(plugin.read_text().replace("0.5", "0.6"))
    assert get_revision(part) == before  # The loaded code has not changed.
    load_plugin(plugin)
    assert get_revision(find_part("aggregator", "cosine_gate")) != before


def test_plan_runs_its_snapshot_of_the_plugin_code(tmp_path, study_directory):
    source = TEMPLATE.read_text().replace("import torch\n", "import torch\nimport gate_hook\n")
    (plugin := tmp_path / "mine.py").write_text(source.replace("# Runs once", "gate_hook.record_call()  #"))
    study = write_study(study_directory / "edited.toml", dataset=DATASET, methods=["cosine_gate"])
    plans = []
    for version in ("old", "new"):
        marker = str(tmp_path / version)
        (tmp_path / "gate_hook.py").write_text(f"def record_call():\n    open({marker!r}, 'w').close()\n")
        plans.append(fsodbench.plan_study(study, plugins=[plugin], scores_only=True))
    for plan, expected in zip(plans, (["old"], ["old", "new"]), strict=True):
        outcome = fsodbench.run_plan(plan, tmp_path / "out", workers=1, threads=1, quiet=True)
        assert (outcome.jobs_run, outcome.failures) == (4, {})
        assert [version for version in ("old", "new") if (tmp_path / version).exists()] == expected


def test_plugin_error_names_its_line_and_rolls_back_registrations(tmp_path):
    lines = TEMPLATE.read_text().splitlines()
    (plugin := tmp_path / "mine.py").write_text("\n".join([*lines, "undefined_name"]))
    with pytest.raises(StudyError, match=f"mine.py failed at line {len(lines) + 1}: NameError"):
        load_plugin(plugin)
    assert "cosine_gate" not in get_methods()
    plugin.write_text("\n".join(lines))
    load_plugin(plugin)
    assert "cosine_gate" in get_methods()


def test_duplicate_part_name_is_rejected(tmp_path):
    (plugin := tmp_path / "mine.py").write_text(TEMPLATE.read_text().replace("cosine_gate", "xqsa"))
    with pytest.raises(StudyError, match="Two aggregator parts are named 'xqsa'"):
        load_plugin(plugin)


def test_aligned_map_excludes_the_padding():
    grid = torch.zeros(4, 8)  # 8 px cells over an input of 24 x 48, padded to 32 x 64.
    grid[1, 4] = 1
    values = align_grid(grid, 8, (24, 48))
    assert values.shape == (48, 96)
    rows, columns = torch.meshgrid(torch.arange(48), torch.arange(96), indexing="ij")
    centre = [float(((axis + 0.5) * values).sum() / values.sum()) / 2 for axis in (columns, rows)]
    assert centre == pytest.approx([36, 12], abs=0.01)


def test_coverage_is_the_fraction_of_each_cell_inside_a_box():
    fractions = compute_coverage(torch.tensor([[5.0, 0, 20, 15]]), (20, 30), (2, 3))
    assert fractions.tolist() == [[[0.5, 1, 0], [0.25, 0.5, 0]]]


def test_heatmap_equals_the_stored_maps_for_the_same_image_and_point(study_directory, results_directory):
    stored = pd.read_csv(results_directory / "heatmaps/maps.csv").query(
        "example == 0 and method in ['ffa', 'xqsa']"
    )
    truth = fsodbench.open_dataset(study_directory / "voc").test.with_classes(["bird"])
    point = tuple(stored[["point_x", "point_y"]].iloc[0])
    result = fsodbench.heatmap("study.toml", truth.images[truth.objects.image[0]].name, "Bird", point=point)
    expected = stored.drop_duplicates(["method", "kind", "index"]).set_index(["method", "kind", "index"])
    assert {(entry.method, entry.kind, entry.index) for entry in result.maps} == set(expected.index)
    with np.load(results_directory / "heatmaps/maps.npz") as arrays:
        for entry in result.maps:
            np.testing.assert_allclose(
                entry.values,
                arrays[expected["array"][entry.method, entry.kind, entry.index]],
                rtol=1e-3,
                atol=1e-5,
            )


def test_point_changes_only_the_support_map(results_directory):
    first, second = (
        {
            entry.kind: entry.values
            for entry in fsodbench.heatmap("study.toml", "000001", "cat", ["xqsa"], point=point).maps
        }
        for point in ((10, 10), (110, 80))
    )
    assert np.array_equal(first["attention"], second["attention"])
    assert not np.array_equal(first["point_attention"], second["point_attention"])
    assert first["point_attention"].mean() == pytest.approx(1, abs=0.02)


def test_heatmap_command_accepts_any_image_and_overwrites_only_figures(run_cli, results_directory, tmp_path):
    Image.new("L", (90, 50), 99).save(image_path := tmp_path / "my photo.png")
    original = image_path.read_bytes()
    command = ["heatmap", "study.toml", image_path, "--class", "bird", "--method"]
    for name in ("maps.png", "maps.png", "maps.pdf", "maps.pdf"):
        status, output, errors = run_cli(
            *command, "xqsa", "--point", "80, 20", "-o", tmp_path / name, "--json"
        )
        assert status == 0, errors
    assert json.loads(output)["point"] == [80, 20]
    assert json.loads(output)["maps"] == {"xqsa": ["attention", "class_score", "point_attention"]}
    assert Image.open(tmp_path / "maps.png").width > 500
    status, _, errors = run_cli(*command, "xqsa", "-o", image_path)
    assert (status, image_path.read_bytes()) == (2, original)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["000001", "--class", "brid"], "did you mean 'bird'"),
        (["000001", "--class", "bird", "--point", "500,5"], "outside the image"),
        (["000001", "--class", "bird", "--point", "5"], "--point takes X,Y"),
        (["000001", "--class", "bird", "--seed", "7"], "No model of ffa with 2 shots and seed 7"),
        (["nothing.jpg", "--class", "bird"], "neither a file nor"),
    ],
)
def test_invalid_heatmap_arguments_are_user_errors(run_cli, results_directory, tmp_path, arguments, message):
    status, _, errors = run_cli("heatmap", "study.toml", *arguments, "-o", tmp_path / "maps.png")
    assert status == 2
    assert message in errors
