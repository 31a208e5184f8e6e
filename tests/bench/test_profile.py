"""`profile`: parameter and MAC counts, curves, model files and results directories."""

import csv
import json

import pytest
import torch
from PIL import Image
from report_cases import add_cost, edit_table, make_results

from fsodbench.analysis.storage.results import Results
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.profiling.cost_table import assign_recipes, write_cost_table
from fsodbench.bench.profiling.profile import (
    disable_score_threshold,
    generate_noise_images,
    prepare_synthetic_target,
    profile,
)
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Support
from fsodbench.methods.io.model_file import SavedModel, save_model
from fsodbench.methods.registry import get_methods
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.cost import build_cost_table
from fsodbench.reports.tables.papers import build_paper_table
from fsodbench.standalone.measurement import count_macs, count_parameters

CPU = Runtime("cpu", "fp32")
TINY_OPTIONS = {"recipe": "tiny", "repeats": 1, "device": "cpu", "precision": "fp32"}
TINY_FLAGS = ("--recipe", "tiny", "--repeats", 1, "--shots", 1, "--precision", "fp32")


def build_paper_model(method, classes):
    with torch.device("meta"):
        return build_model(resolve_settings(method, "paper").parts, classes)


@pytest.mark.parametrize(
    ("method", "published"), [("meta_rcnn", (45.99, 46.72)), ("ffa", (65.68, 66.5)), ("drd", (69.58, 70.32))]
)
def test_trainable_parameter_counts_equal_fpd_table_5(method, published):
    counts = (
        count_parameters(build_paper_model(method, classes))["params_trainable"] for classes in (20, 80)
    )
    assert tuple(round(parameter_count / 1e6, 2) for parameter_count in counts) == published


@pytest.mark.golden
def test_parameter_counts_equal_those_of_the_authors_models(get_shared_path):
    with get_shared_path("golden/parameter_counts.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["table5_rule"]]
    assert len(rows) == 4
    for row in rows:
        model = build_paper_model(row["model"].replace("fpd", "ffa"), {"voc": 20, "coco": 80}[row["dataset"]])
        assert list(count_parameters(model).values()) == [int(row["total"]), int(row["table5_rule"])]


@torch.no_grad()
def test_c4_model_macs_equal_the_closed_form_for_300_regions():
    settings = resolve_settings("meta_rcnn", "paper", variant={"backbone": {"depth": 14, "width": 4}})
    model = disable_score_threshold(build_model(settings.parts, 20))
    memory = prepare_synthetic_target(model, settings, 20, 1, CPU).predictor.memory
    counted = count_macs(
        lambda: model.detect(generate_noise_images((608, 1008)), memory), dict(model.named_children())
    )
    cells = 38 * 63
    assert counted.by_part["rpn"] == cells * 512 * (9 * 64 + 90)
    assert counted.by_part["regions"] == cells * 64 * (32 + 128) + 300 * 49 * 32 * (9 * 32 + 128)
    assert counted.macs - sum(counted.by_part.values()) == 300 * 128 * 6 * 20


def test_json_has_the_documented_keys_and_parts_sum_to_totals(run_cli):
    status, output, errors = run_cli("profile", "--method", "ffa", "--cross-check", "--json", *TINY_FLAGS)
    row = json.loads(output)
    assert (status, errors, row["weights"], row["classes"], row["proposals"]) == (0, "", "synthetic", 20, 100)
    for key in ("params_total", "params_trainable", "gmacs"):
        assert sum(part[key] for part in row["parts"].values()) == pytest.approx(row[key])
    assert row["gflops"] == 2 * row["gmacs"] and row["fps"] == pytest.approx(1000 / row["latency_ms"])
    assert row["peak_memory_mb"] > 4 * row["params_total"] / 2**20
    assert {"select_boxes", "pool_bins"} <= set(row["uncounted"])
    assert row["environment"]["torch"] == torch.__version__.split("+")[0]
    assert row["cross_check"]["fvcore_gmacs"] == pytest.approx(row["gmacs"], rel=1e-6)


def test_untrained_dense_detector_runs_both_towers_for_every_class():
    one, five = profile("frw", classes=[1, 5], shots=[1], sizes=[(64, 96)], **TINY_OPTIONS)
    cells = 16 * 24 + 8 * 12 + 4 * 6
    towers = 9 * 16 * (32 + 2) + 9 * 16 * (32 + 4)
    assert [row["parts"]["fusion and head"]["gmacs"] * 1e9 for row in (one, five)] == pytest.approx(
        [cells * towers, 5 * cells * towers]
    )


def test_curves_cover_every_combination():
    rows = profile("dana", classes=[2], shots=[1, 3], sizes=[(32, 32), (64, 64)], **TINY_OPTIONS)
    assert [(row["shots"], row["height"]) for row in rows] == [(1, 32), (1, 64), (3, 32), (3, 64)]
    assert rows[0]["gmacs"] < rows[2]["gmacs"] < rows[3]["gmacs"]


def test_model_file_applies_its_score_threshold_only_on_real_images(tmp_path, run_cli):
    settings = resolve_settings("frw", "tiny", variant={"detector": {"score_threshold": 0.99}})
    support = Support(
        generate_noise_images((64, 64), 2), torch.tensor([8.0, 8, 50, 50]).repeat(2, 1, 1), torch.arange(2)
    )
    save_model(
        file := tmp_path / "model", SavedModel(build_model(settings.parts, 2), settings, ("a", "b"), support)
    )
    Image.new("RGB", (1000, 600)).save(tmp_path / "image.png")
    forced, real = (profile(model=file, images=images, repeats=1)[0] for images in (None, tmp_path))
    assert (real["classes"], real["shots"], real["weights"]) == (2, 1, "trained")
    assert (real["height"], real["width"]) == (forced["height"], forced["width"])
    assert real["gmacs"] < forced["gmacs"]
    assert "every class's branch is made to run" in run_cli("profile", "--model", file, "--repeats", 1)[1]


def test_output_directory_provides_the_measured_rows_of_table_5(tmp_path, run_cli):
    assert run_cli("profile", "--out", tmp_path, "--method", "meta_rcnn,ffa", *TINY_FLAGS)[0] == 0
    measured = Results(tmp_path).read_table("cost")
    assert measured[["method", "classes"]].to_numpy().tolist() == [
        [method, classes] for method in ("meta_rcnn", "ffa") for classes in (20, 80)
    ]
    rows = [row.cells for row in build_paper_table("fpd:5", [StudyResults(tmp_path)]).rows]
    (measured_row,) = (row for row in rows if row[0] == "FPD" and row[1].startswith("measured"))
    assert measured_row[-1] == f"{measured['fps'].iloc[-1]:.2f}"


def test_cost_table_keeps_other_methods_only_if_measured_alike(tmp_path):
    def list_rows(method, class_count, repeats=1):
        write_cost_table(tmp_path, [method], recipe="tiny", classes=[class_count], shots=[1], repeats=repeats)
        results = Results(tmp_path)
        table = results.read_table("cost")
        assert list(results.info.methods) == table["method"].tolist()
        return table[["method", "classes"]].to_numpy().tolist()

    list_rows("frw", 2)
    assert list_rows("dana", 3) == [["frw", 2], ["dana", 3]]
    assert list_rows("dana", 4) == [["frw", 2], ["dana", 4]]
    assert list_rows("dana", 4, repeats=2) == [["dana", 4]]


def test_cost_table_covers_every_method_and_names_a_differing_recipe(tmp_path):
    recipes = assign_recipes((), "paper")
    assert recipes.keys() == {name for name, method in get_methods().items() if not method.is_adapter}
    assert assign_recipes(["proto_rcnn", "ffa"], "paper") == {"proto_rcnn": "laptop", "ffa": "paper"}
    add_cost(results := make_results(tmp_path, ("proto_rcnn", "ffa")))
    edit_table(results, "cost", lambda cost: cost.assign(recipe=cost["method"].map(recipes)))
    rows = build_cost_table(StudyResults(tmp_path)).rows
    assert [row.cells[1] for row in rows] == ["laptop recipe", "paper recipe"]


def test_recipe_file_is_recorded_by_name_without_its_path(tmp_path, run_cli):
    (recipe := tmp_path / "custom.toml").write_text('extends = "tiny"\n')
    command = ("profile", "--method", "frw", "--classes", 2, *TINY_FLAGS, "--recipe", recipe, "--json")
    for options in ((), ("--out", tmp_path / "out")):
        status, output, _ = run_cli(*command, *options)
        assert (status, json.loads(output)["recipe"]) == (0, "custom")
        assert tmp_path.name not in output
    assert Results(tmp_path / "out").info.protocol.recipe == "custom"
    assert not any(tmp_path.name in path.read_text() for path in (tmp_path / "out").glob("[!.]*.*"))


def test_study_results_directory_is_rejected_as_output(tmp_path, run_cli):
    make_results(tmp_path)
    before = (tmp_path / "study.json").read_bytes()
    assert "holds the results of a study" in run_cli("profile", "--out", tmp_path, *TINY_FLAGS)[2]
    assert (tmp_path / "study.json").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((), "either --method"),
        (("--method", "fffa"), "did you mean 'ffa'"),
        (("--method", "ffa", "--classes", "0"), "--classes must be from 1"),
        (("--method", "ffa", "--shots", "ten"), "non-negative integers"),
        (("--method", "ffa", "--size", "600"), "height x width"),
        (("--method", "ffa", "--size", "600 X 100000"), "--size must be from 32 to 4,096"),
        (("--model", "file", "--classes", "3"), "its own recipe"),
    ],
)
def test_invalid_options_are_user_errors(run_cli, arguments, expected_message):
    status, output, errors = run_cli("profile", *arguments)
    assert (status, output) == (2, "") and expected_message in errors


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["meta_rcnn", "ffa", "drd", "xqsa"])
def test_80_classes_fit_in_24_gib(method):
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    (row,) = profile(method, classes=[80], sizes=[(800, 1333)], device="cuda")
    assert row["peak_memory_mb"] < 24 * 1024
