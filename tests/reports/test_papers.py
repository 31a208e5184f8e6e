"""The papers' tables."""

from dataclasses import replace

import pytest
from report_cases import add_cost, get_paper_split, make_results

from fsodbench.analysis.storage.results import Results
from fsodbench.reports.build import write_report
from fsodbench.reports.plots.paper_figures import build_fpd_figure5
from fsodbench.reports.published import load_published_values
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.papers import LAYOUTS, build_paper_table

PAPER_PROTOCOL = {"recipe": "paper", "rule": "voc07", "test_count": 4952, "other_objects": "background"}


def make_voc_study(directory, methods=("meta_rcnn", "ffa"), split="1", protocol=PAPER_PROTOCOL, **info):
    make_results(
        directory, methods, protocol=protocol, splits={"custom": get_paper_split("voc", split)}, **info
    )
    return StudyResults(directory)


def get_rows(table, *leading_cells):
    return [
        list(row.cells[len(leading_cells) :])
        for row in table.rows
        if tuple(row.cells[: len(leading_cells)]) == leading_cells
    ]


def test_packaged_published_values_match_reference(get_shared_path):
    assert (
        load_published_values().to_csv(index=False).splitlines()
        == get_shared_path("spec/published.csv").read_text().splitlines()
    )


@pytest.mark.parametrize("key", LAYOUTS)
def test_every_published_cell_is_printed_and_unmeasured_cells_say_not_run(tmp_path, key):
    make_results(tmp_path, methods=("other",))
    table = build_paper_table(key, [StudyResults(tmp_path)])
    published = load_published_values()
    expected = published.loc[published["source"] + ":" + published["table"] == key, "value"]
    printed = [
        cell
        for row in table.rows
        if "published" in row.cells
        for cell in row.cells[table.text_column_count :]
        if cell
    ]
    assert sorted(printed) == sorted(expected)
    unmeasured = {
        cell
        for row in table.rows
        if "published" not in row.cells
        for cell in row.cells[table.text_column_count :]
    }
    assert unmeasured - {""} == {"not run"}
    assert {len(row.cells) for row in table.rows} == {len(table.header)}
    assert ("CLIP" in " ".join(table.notes)) == (key == "fpd:2")
    assert ("episodes" in " ".join(table.notes)) == key.startswith("xqsa")


def test_measured_row_follows_published_row(tmp_path):
    assert get_rows(build_paper_table("fpd:4", [make_voc_study(tmp_path)]), "+ FFA") == [
        ["published", "64.0", "67.6", "68.4", ""],
        ["measured", "not run", "not run", "56.0 ± 2.5", "3"],
    ]


def test_split_is_matched_by_classes_and_single_run_is_first_seed(tmp_path):
    table = build_paper_table("fpd:1", [make_voc_study(tmp_path, split="2")])
    assert get_rows(table, "single", "FPD", "measured") == [[*["not run"] * 9, "55.0", *["not run"] * 5, "1"]]
    assert get_rows(table, "multiple", "FPD", "measured")[0][9] == "56.0 ± 2.5"


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"recipe": "laptop"}, "its recipe is laptop"),
        ({"dev": True}, "held-out"),
        ({"test_count": 500}, "500 test images, not 4,952"),
        ({"rule": "voc"}, "AP rule"),
        ({"other_objects": "ignore"}, "other objects"),
    ],
)
def test_protocol_deviation_is_not_a_reproduction(tmp_path, overrides, reason):
    table = build_paper_table("fpd:3", [make_voc_study(tmp_path, protocol=PAPER_PROTOCOL | overrides)])
    assert set(table.data["source"]) == {"published", "measured, not a reproduction"}
    assert "not a reproduction" in table.notes[0] and reason in table.notes[0]


def test_table_5_uses_trainable_parameters_and_twice_the_macs(tmp_path):
    results = make_results(tmp_path, protocol={"recipe": "paper"})
    add_cost(results, classes=(20, 80))
    (tmp_path / "scores.csv").unlink()
    table = build_paper_table("fpd:5", [StudyResults(tmp_path)])
    assert get_rows(table, "FPD", "measured") == [["2.00", "42.00", "10.00", "2.00", "162.00", "10.00"]]


def test_figure_5_sorts_query_counts_numerically(tmp_path):
    (table,), (figure,) = build_fpd_figure5(
        make_voc_study(tmp_path, [f"ffa[queries_per_class={count}]" for count in (10, 3)])
    )
    assert [list(row.cells) for row in table.rows] == [["3", "56.0 ± 2.5"], ["10", "51.0 ± 2.5"]]
    assert figure.files["pdf"].startswith(b"%PDF")


def test_xqsa_table_1_includes_compatible_sibling_studies(tmp_path):
    for dataset, protocol in (("dota", {}), ("voc", {}), ("dior", {"dev": True})):
        splits = {"1": get_paper_split(dataset)}
        make_results(tmp_path / dataset, ("xqsa",), protocol=protocol, splits=splits, paper_table="xqsa:1")
    write_report(tmp_path / "dota")
    text = (tmp_path / "dota/tables/xqsa_table1.md").read_text()
    assert "| DOTA | XQSA | measured, not a reproduction | 56.0 ± 2.5 |" in text
    assert "| VOC | XQSA | measured, not a reproduction |" in text
    assert "| DIOR | XQSA | ours | not run |" in text
    assert (tmp_path / "dota/figures/xqsa_figure1.pdf").exists()


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [({"altered": True}, "its settings"), ({"train_count": 5011}, "5,011 training images")],
)
def test_training_deviation_is_not_a_reproduction(tmp_path, overrides, reason):
    assert (
        "ran the paper's recipe"
        in build_paper_table("fpd:3", [make_voc_study(tmp_path, protocol=PAPER_PROTOCOL)]).notes[0]
    )
    results = Results(tmp_path)
    results.write_info(replace(results.info, **overrides))
    assert reason in build_paper_table("fpd:3", [StudyResults(tmp_path)]).notes[0]
