"""Selected tables and figures for a paper, the public plots, and the order of an overview's studies."""

import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from report_cases import add_cost, add_details, add_paired, edit_table, make_results

import fsodbench
from fsodbench.analysis.storage.csv_tables import read_csv
from fsodbench.analysis.storage.results import VariantInfo
from fsodbench.bench.config.study import Variant
from fsodbench.errors import UserError
from fsodbench.reports.discovery import load_overview
from fsodbench.reports.plots.figures import render_study_figures
from fsodbench.reports.study import StudyResults
from fsodbench.reports.sweeps import list_swept_settings, remove_setting

GRID_LABELS = ("ffa[count=10,lr=0.1]", "ffa[count=2,lr=0.1]", "ffa[count=10,lr=0.2]", "ffa[count=2,lr=0.2]")


@pytest.fixture
def study(tmp_path):
    return make_results(tmp_path / "study", ("meta_rcnn", "drd", "ffa"), (1, 10))


def get_table_lines(run_cli, *arguments):
    status, output, errors = run_cli("report", *arguments)
    assert status == 0, errors
    return [line for line in output.splitlines() if line.startswith("| ")]


def test_latex_has_selected_rows_shot_columns_bold_best_and_label(study, run_cli, tmp_path):
    path = tmp_path / "main.tex"
    options = (
        "--methods",
        "drd,meta_rcnn",
        "--metric",
        "ap",
        "--label",
        "tab:main",
        "--caption",
        "5% & more",
    )
    assert run_cli("report", study.directory, "-o", path, *options)[0] == 0
    lines = path.read_text(encoding="utf-8").splitlines()
    assert [line for line in lines if line.endswith(r"\\")] == [
        r"Method & 1 shot & 10 shots \\",
        r"DRD & \textbf{\boldmath 23.5 $\pm$ 1.2} & \textbf{\boldmath 28.0 $\pm$ 1.2} \\",
        r"Meta R-CNN & 21.0 $\pm$ 1.2 & 25.5 $\pm$ 1.2 \\",
    ]
    assert lines[lines.index(r"\caption{5\% \& more}") + 1] == r"\label{tab:main}"
    assert "DRD: reconstructed" in " ".join(lines) and not (study.directory / "index.html").exists()


@pytest.mark.parametrize(
    ("interval", "expected"),
    # 0.90 and 0.94 have a standard deviation of 0.0283 and a standard error of 0.02; t(1) is 12.706.
    [("margin", "92.0 ± 25.4"), ("bounds", "92.0 [66.6, 100.0]"), ("std", "92.0 ± 2.8"), ("none", "92.0")],
)
def test_interval_format_holds_where_interval_is_clipped_and_ties_are_bold(
    tmp_path, run_cli, interval, expected
):
    results = make_results(tmp_path, seeds=(0, 1))
    edit_table(results, "scores", lambda scores: scores.assign(value=0.9 + 0.04 * scores["seed"]))
    assert get_table_lines(run_cli, tmp_path, "--interval", interval)[1:] == [
        f"| {name} | **{expected}** |" for name in ("Meta R-CNN", "FFA")
    ]


def test_size_layout_and_json_contain_the_selected_cells(study, run_cli):
    options = (
        "--layout",
        "sizes",
        "--shots",
        "10",
        "--methods",
        "ffa",
        "--group",
        "base",
        "--interval",
        "none",
    )
    assert get_table_lines(run_cli, study.directory, *options)[1:] == ["| FFA | 66.0 | 46.0 | 71.0 | 81.0 |"]
    rows = json.loads(run_cli("report", study.directory, *options, "--json")[1])
    assert [row["mean"] for row in rows] == pytest.approx([0.66, 0.46, 0.71, 0.81])


def test_sweep_has_sorted_values_and_a_row_for_each_other_setting(tmp_path, run_cli):
    results = make_results(tmp_path, ("tfa", *GRID_LABELS))
    options = ("--layout", "sweep", "--interval", "none")
    assert "one of count, lr" in run_cli("report", tmp_path, *options)[2]
    assert get_table_lines(run_cli, tmp_path, *options, "--setting", "count", "--methods", "ffa") == [
        "| Method | count, 10 shots, 2 | count, 10 shots, 10 |",
        "| ffa[lr=0.1] | 61.0 | 56.0 |",
        "| ffa[lr=0.2] | **71.0** | **66.0** |",
    ]
    ax = fsodbench.plot_ap_by_setting(fsodbench.load_results(tmp_path), Figure().subplots(), "count")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["2", "10"]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines[:2]], [[61, 56], [71, 66]])
    edit_table(results, "scores", lambda scores: scores.query("group == 'novel' and size == 'all'"))
    names = {figure.name for figure in render_study_figures(StudyResults(tmp_path))}
    assert {"ap50_by_setting_count_10shot", "ap50_by_setting_lr_10shot"} <= names


def test_swept_value_can_be_a_list():
    labels = ["a[side=[0,32],detector.kind=fcos]", "a[side=[32,96],detector.kind=fcos]"]
    assert list_swept_settings(labels) == {"side": ["[0,32]", "[32,96]"]}
    assert remove_setting(labels[0], "side") == ("a[detector.kind=fcos]", "[0,32]")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--methods", "fa"), "did you mean 'ffa'"),
        (("--metric", "map"), "Unknown metric"),
        (("--shots", "7"), "Unknown shot count"),
        (("--layout", "size"), "did you mean 'sizes'"),
        (("--layout", "sweep"), "No setting is swept"),
        (("--setting", "lr"), "needs the layout 'sweep'"),
        (("--label", "a}b"), "`label` may contain only"),
        (("-o", "table.docx"), "must end in"),
        (("-o", "study/scores.csv", "--overwrite"), "would replace the input"),
        (("-o", "figure.pdf", "--layout", "sizes"), "needs one value of `shots`"),
        (("-o", "figure.pdf", "--interval", "std"), "apply to tables"),
    ],
)
def test_invalid_selection_is_a_user_error(study, run_cli, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    status, _, errors = run_cli("report", study.directory, *options)
    assert status == 2 and message in " ".join(errors.split())
    assert [path.name for path in tmp_path.iterdir()] == ["study"]


def test_export_replaces_only_unmodified_output(study, tmp_path):
    for name in ("table.md", "figure.png"):
        for metric in ("ap50", "ap"):
            path = fsodbench.export_scores(study.directory, tmp_path / name, metric=metric)
    assert Image.open(path).width == 990
    (path := tmp_path / "table.md").write_text(path.read_text(encoding="utf-8") + "edit", encoding="utf-8")
    with pytest.raises(UserError, match="--overwrite"):
        fsodbench.export_scores(study.directory, path)
    rows = read_csv(
        fsodbench.export_scores(study.directory, tmp_path / "table.csv", methods=["ffa"], shots=[1])
    )
    assert rows[["mean", "std"]].to_numpy().tolist() == [[0.52, 0.01]]


def test_variant_inherits_caveat_and_is_defined_unless_imported(tmp_path, run_cli):
    variants = {"wide": VariantInfo("drd", {"aggregator.key_width": 512})}
    results = make_results(tmp_path, ("wide", "xqsa"), variants=variants)
    edit_table(
        results,
        "scores",
        lambda rows: rows.assign(source=rows["source"].mask(rows["method"] == "xqsa", "imported")),
    )
    output = run_cli("report", tmp_path, "--metric", "ap")[1]
    assert "\nwide: reconstructed" in output and "wide: drd with aggregator.key_width = 512." in output


def test_recorded_variant_settings_have_dotted_names_and_no_absolute_path(tmp_path):
    variant = Variant("wide", "drd", {"backbone": {"weights": str(tmp_path / "a.pt"), "name": "timm/b"}})
    assert variant.flatten_settings() == {"backbone.weights": "a.pt", "backbone.name": "timm/b"}


def test_public_plots_draw_the_frames_of_load_results(study):
    for add_table in (add_paired, add_cost, add_details):
        add_table(study)
    scores, paired, errors, cost = (
        fsodbench.load_results(study.directory, name) for name in ("scores", "paired", "errors", "cost")
    )

    def draw_markers(plot, frame, *arguments):
        return np.asarray(plot(frame, Figure().subplots(), *arguments).collections[-1].get_offsets())

    np.testing.assert_allclose(
        draw_markers(fsodbench.plot_ap_by_shots, scores)[:, 1], [42, 47, 52, 51, 56, 61]
    )
    with pytest.raises(UserError, match="several values of `shots`"):
        draw_markers(fsodbench.plot_ap_by_size, scores)
    scores, paired, errors = (frame[frame["shots"] == 10] for frame in (scores, paired, errors))
    np.testing.assert_allclose(draw_markers(fsodbench.plot_ap_by_size, scores)[::3, 1], [51, 31, 56, 66])
    with_cost = scores.merge(cost[["method", "gmacs"]])
    np.testing.assert_allclose(
        draw_markers(fsodbench.plot_ap_by_cost, with_cost), [[4, 51], [5, 56], [6, 61]]
    )
    np.testing.assert_allclose(draw_markers(fsodbench.plot_paired_gains, paired, "drd"), [[5, 0], [-5, 1]])
    ax = fsodbench.plot_error_types(errors, Figure().subplots())
    assert [text.get_text() for text in ax.texts[3::6]] == ["20.0"] * 3


def test_overview_lists_featured_studies_first_and_demonstrations_last(tmp_path):
    for name in ("a", "b", "c", "suite/x", "suite/y", "c/archive"):
        make_results(tmp_path / name, ("ffa",), seeds=(0,), demonstration=name == "a")
    config = tmp_path / "report.toml"
    config.write_text('featured = ["suite/y", "c", "suite"]')
    assert [study.name for study in load_overview(tmp_path).studies] == ["suite/y", "c", "suite/x", "b", "a"]
    for text, message in [
        ('featured = ["suite/z"]', "Unknown study 'suite/z'"),
        ('feature = ["a"]', "did you mean 'featured'"),
        ('featured = "a"', "featured"),
        ("featured = [a]", "line 1"),
    ]:
        config.write_text(text)
        with pytest.raises(UserError, match=f"report.toml: .*{message}"):
            load_overview(tmp_path)
