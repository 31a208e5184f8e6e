"""The content of tables, findings and plots, on values that can be verified by hand."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from report_cases import add_cost, add_details, add_paired, edit_table, make_results

from fsodbench.analysis.compare import write_paired_differences
from fsodbench.errors import UserError
from fsodbench.reports.frames import select_rows
from fsodbench.reports.plots import axes
from fsodbench.reports.study import StudyResults
from fsodbench.reports.style import assign_styles
from fsodbench.reports.tables.findings import build_findings, describe_missing_runs
from fsodbench.reports.tables.scores import build_study_tables
from fsodbench.reports.tables.table import to_markdown


def get_cells(results, name, **filters):
    table = next(table for table in build_study_tables(StudyResults(results.directory)) if table.name == name)
    return {row.cells[0]: list(row.cells[1:]) for row in table.rows if filters.items() <= row.filters.items()}


def get_findings_text(results):
    return " ".join(
        sentence
        for sentences in build_findings(StudyResults(results.directory)).values()
        for sentence in sentences
    )


def test_cell_shows_mean_and_half_width_of_t_interval(tmp_path):
    # 0.50, 0.51 and 0.52: the standard error is 0.01 / sqrt(3), and t(2) is 4.303.
    rows = get_cells(make_results(tmp_path), "ap50", group="novel")
    assert rows["Meta R-CNN"] == ["51.0 ± 2.5", "31.0 ± 2.5", "56.0 ± 2.5", "66.0 ± 2.5", "3"]
    assert rows["Objects"] == ["300", "100", "100", "100", ""]


def test_single_seed_has_no_interval(tmp_path):
    assert get_cells(make_results(tmp_path, seeds=(0,)), "ap50", group="novel")["FFA"][0] == "55.0"


def test_missing_seeds_and_methods_are_listed(tmp_path):
    results = make_results(tmp_path)
    edit_table(results, "scores", lambda scores: scores[(scores["method"] == "ffa") & (scores["seed"] != 1)])
    rows = get_cells(results, "ap50", group="novel")
    assert rows["FFA"][-1] == "2 of 3"
    assert rows["Meta R-CNN"] == [*["not run"] * 4, "0 of 3"]
    assert describe_missing_runs(StudyResults(tmp_path)) == [
        "Not run with 10 shots: any seed of Meta R-CNN.",
        "Not run with 10 shots: seed 1 of FFA.",
    ]


def test_unequal_seeds_add_a_caveat(tmp_path):
    results = make_results(tmp_path)
    assert "different seeds" not in get_findings_text(results)
    edit_table(results, "scores", lambda scores: scores[(scores["method"] != "ffa") | (scores["seed"] != 1)])
    add_details(results)
    write_paired_differences(results)
    assert "These means are over different seeds" in get_findings_text(results)
    assert get_cells(results, "errors", group="novel", size="all")["FFA"][-1] == "2 of 3"
    assert get_cells(results, "classes", group="novel")["Seeds"] == ["", "3", "2 of 3"]
    assert get_cells(results, "paired_ap50", group="novel")["FFA"][-1] == "2"


def test_interval_is_clipped_to_ap_range(tmp_path):
    results = make_results(tmp_path, ("ffa",), seeds=(0, 1))
    edit_table(results, "scores", lambda scores: scores.assign(value=0.9 + 0.04 * scores["seed"]))
    assert get_cells(results, "ap50", group="novel")["FFA"][0] == "92.0 [66.6, 100.0]"  # t(1) is 12.706.


def test_every_table_marks_additional_pretraining(tmp_path):
    results = make_results(tmp_path, ("ffa", "proto_rcnn"), pretraining={"proto_rcnn": "dinov2 and resnet18"})
    for add_table in (add_paired, add_cost, add_details):
        add_table(results)
    note = "†More pre-training in Proto R-CNN: also resnet18."
    assert note in get_findings_text(results)
    for text in map(to_markdown, build_study_tables(StudyResults(tmp_path))):
        assert "Proto R-CNN†" in text and note in text


@pytest.mark.parametrize(
    ("dataset", "protocol", "expected"),
    [
        ("voc", {"test_count": 4951}, "voc subset, "),
        ("coco", {"test_count": 4952}, "coco subset, "),
        ("voc", {"test_count": 4952}, "voc, "),
        ("voc", {"test_count": 500, "dev": True}, "voc, "),
        ("toy", {"test_count": 10}, "toy, "),
    ],
)
def test_footer_marks_test_subset_of_a_benchmark(tmp_path, dataset, protocol, expected):
    make_results(tmp_path, dataset=dataset, protocol=protocol)
    texts = [to_markdown(table) for table in build_study_tables(StudyResults(tmp_path))]
    assert texts and all(f"\n{expected}" in text for text in texts)


def test_findings_exclude_repeated_methods(tmp_path):
    results = make_results(tmp_path, ("ffa", "again"), repeats={"again": "ffa"})
    assert "FFA has a mean novel AP50 of 51.0" in get_findings_text(results)


def test_sparse_bins_empty_bins_and_imported_rows_are_marked(tmp_path):
    results = make_results(tmp_path)
    add_paired(results)
    scores = results.read_table("scores")
    scores.loc[scores["size"] == "small", "objects"] = 29
    scores.loc[scores["size"] == "large", ["value", "objects"]] = np.nan, 0
    scores.loc[scores["method"] == "ffa", "source"] = "imported"
    results.write_table("scores", scores)
    row = get_cells(results, "ap50", group="novel")["FFA (imported)"]
    assert row[:4] == ["56.0 ± 2.5", "36.0 ± 2.5*", "61.0 ± 2.5", "no objects"]
    assert "Too few novel objects to compare methods on small objects: 29." in get_findings_text(results)


def test_findings_state_no_interval_for_equal_scores(tmp_path):
    results = make_results(tmp_path, methods=("mask_proto",))
    results.write_table("scores", results.read_table("scores").assign(value=0.642))
    assert "64.2 (3 seeds, all with this score)" in get_findings_text(results)


def test_findings_state_a_gain_only_if_paired_verdict_is_better(tmp_path):
    results = make_results(tmp_path)
    assert (
        "FFA has the highest mean novel AP50: 56.0 (95% interval 53.5 to 58.5, 3 seeds)."
        in get_findings_text(results)
    )
    assert "no gain is claimed" in get_findings_text(results) and "beats" not in get_findings_text(results)
    add_paired(results, "unresolved")
    assert "Its lead over Meta R-CNN is unresolved." in get_findings_text(
        results
    ) and "beats" not in get_findings_text(results)
    add_paired(results, "better")
    assert "it beats Meta R-CNN (+5.0 [+3.0, +7.0]), for these base models." in get_findings_text(results)


def test_findings_state_intersection_of_scopes(tmp_path):
    results = make_results(tmp_path, methods=("meta_rcnn", "drd", "ffa"))
    add_paired(results, "better")
    edit_table(
        results,
        "paired",
        lambda paired: paired.assign(
            scope=paired["scope"].mask(paired["baseline"] == "drd", "for these test images")
        ),
    )
    assert "and Meta R-CNN, for these base models and test images." in get_findings_text(results)


def test_gain_table_lists_each_pair_once(tmp_path):
    results = make_results(tmp_path)
    noise = {0: 0.001, 1: -0.001, 2: 0}
    edit_table(
        results,
        "scores",
        lambda scores: scores.assign(
            value=scores["value"] + scores["seed"].map(noise) * (scores["method"] == "ffa")
        ),
    )
    write_paired_differences(results)
    rows = get_cells(results, "paired_ap50", group="novel")
    assert list(rows) == ["FFA"]
    assert rows["FFA"][:2] == ["Meta R-CNN", "+5.0 [+4.8, +5.2] better"]
    assert "it beats Meta R-CNN" in get_findings_text(results)


def test_findings_name_all_tied_methods(tmp_path):
    results = make_results(tmp_path)
    edit_table(results, "scores", lambda scores: scores.assign(value=0.0))
    assert "Meta R-CNN and FFA share the highest mean novel AP50: 0.0." in get_findings_text(results)


def test_cost_error_noise_and_map_score_values_match_inputs(tmp_path):
    results = make_results(tmp_path)
    add_cost(results, classes=(80, 4))
    add_details(results)
    # The study has four classes, so the rows for 80 do not apply.
    assert "from 4.00 GMACs (Meta R-CNN) to 5.00 (FFA)" in get_findings_text(results)
    assert "costliest error type is poor box for Meta R-CNN and FFA" in get_findings_text(results)
    assert get_cells(results, "errors", group="novel", size="all")["FFA"][3] == "20.0 (7)"
    assert get_cells(results, "noise")["FFA"] == ["1.3", "not run", "3"]  # The gaps are 1, 1 and 2 points.
    assert get_cells(results, "map_scores")["FFA"] == ["Attention", "40.0", "10.0", "20.0", "60", "3"]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda cost: cost.drop(columns="method"), "no column `method`"),
        (lambda cost: cost.assign(gmacs="fast"), "`gmacs` must be a number, not 'fast'"),
    ],
)
def test_corrupt_table_error_names_file_and_column(tmp_path, transform, message):
    results = make_results(tmp_path)
    add_cost(results)
    edit_table(results, "cost", transform)
    with pytest.raises(UserError, match=f"cost.csv.*{message}"):
        build_study_tables(StudyResults(tmp_path))


def test_styles_are_stable_and_distinct():
    built_in = ["meta_rcnn", "drd", "ffa", "xqsa", "frw", "dana", "cam", "tfa", "scalemix", "proto_rcnn"]
    styles = assign_styles([*built_in, *(f"variant{i}" for i in range(40))])
    assert len({(style.colour, style.marker) for style in styles.values()}) == 50
    assert all(assign_styles([method])[method] == styles[method] for method in built_in)
    assert len({style.colour for style in assign_styles([*built_in, *"abcdefgh"]).values()}) == 18


def test_size_plot_draws_stored_means_and_intervals(tmp_path):
    study = StudyResults(make_results(tmp_path).directory)
    summary = select_rows(study.summary, group="novel", size="small", metric="ap50")
    ax = axes.plot_means_by_method(summary, Figure().subplots(), study.styles)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [[31, 0], [36, 1]])
    np.testing.assert_allclose(ax.lines[0].get_xdata(), [28.516, 33.484], atol=1e-3)


def test_learning_plot_labels_last_quarter_loss_change():
    step = np.arange(1, 41)
    losses = {"ffa": np.maximum(1, 21 - step), "drd": np.where(step > 30, 0.8, 1)}
    curves = pd.concat(
        pd.DataFrame({"method": method, "step": step, "loss": loss}) for method, loss in losses.items()
    )
    ax = axes.plot_learning_curves(curves, Figure().subplots(), assign_styles(list(losses)))
    assert [text.get_text() for text in ax.texts] == ["+0%", "\N{MINUS SIGN}20%"]
