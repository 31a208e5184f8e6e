"""Parsing and validating study files."""

from dataclasses import replace
from typing import get_args

import pytest
from tiny import write_study

from fsodbench.bench.config.study import PaperTable, is_altered, read_study
from fsodbench.errors import StudyError, UserError
from fsodbench.reports.tables.papers import LAYOUTS

STUDY_TEXT = """title = "Café"
shots = [1, "all"]
seeds = [0, 1, 2]
base_seeds = [7, 8]

[dataset]
name = "voc"
splits = [1, "2"]

[[methods]]
name = "ffa"
settings = { "aggregator.shots" = "mean", base.steps = 5 }
grid.aggregator.queries_per_class = [1, 3]
"""


def parse_study(tmp_path, content):
    (path := tmp_path / "study.toml").write_bytes(content)
    return read_study(path)[0]


def test_grid_creates_one_labelled_variant_per_point(tmp_path):
    study = parse_study(tmp_path, STUDY_TEXT.encode())
    assert {variant.label: variant.settings for variant in study.list_variants()} == {
        f"ffa[queries_per_class={count}]": {
            "aggregator": {"shots": "mean", "queries_per_class": count},
            "base": {"steps": 5},
        }
        for count in (1, 3)
    }
    assert (study.shots, study.dataset.splits) == ((1, "all"), ("1", "2"))
    assert [study.get_base_seed(seed) for seed in study.seeds] == [7, 8, 7]


def test_empty_settings_table_is_preserved(tmp_path):
    method = {"name": "ffa", "settings": {"finetune.mining": {}, "base": {}}, "grid": {"base.steps": [1, 2]}}
    study, _ = read_study(write_study(tmp_path / "a.toml", methods=[method]))
    assert [variant.settings for variant in study.list_variants()] == [
        {"finetune": {"mining": {}}, "base": {"steps": steps}} for steps in (1, 2)
    ]


def test_labels_use_dotted_paths_for_ambiguous_settings(tmp_path):
    grid = {"fusion.kind": ["nlf"], "base.lr": [0.1], "finetune.lr": [0.2], "aggregator.transfer": [False]}
    study, _ = read_study(write_study(tmp_path / "a.toml", methods=[{"name": "ffa", "grid": grid}]))
    assert study.list_variants()[0].label == "ffa[fusion.kind=nlf,base.lr=0.1,finetune.lr=0.2,transfer=false]"


@pytest.mark.parametrize(
    "content",
    [STUDY_TEXT.encode("utf-8-sig"), STUDY_TEXT.replace("\n", "\r\n").encode(), STUDY_TEXT.strip().encode()],
)
def test_bom_crlf_and_missing_final_newline_are_accepted(tmp_path, content):
    assert parse_study(tmp_path, content) == parse_study(tmp_path, STUDY_TEXT.encode())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shot": [1]}, "did you mean 'shots'"),
        ({"seeds": None}, "`seeds` is missing"),
        ({"shots": 10}, "a list, in square brackets"),
        ({"shots": [-1]}, "greater than or equal to 0"),
        ({"shots": [2.5]}, "`shots` cannot be [2.5]"),
        ({"shots": [True]}, "not true or false"),
        ({"seeds": []}, "at least one value"),
        ({"seeds": [1, 1]}, "holds 1 more than once"),
        ({"methods": ["ffa", "ffa"]}, "its own `label`"),
        ({"methods": [{"name": "ffa", "label": " "}]}, "a name on one line"),
        ({"methods": [{"name": "ffa", "setings": {}}]}, "did you mean 'methods.settings'"),
        ({"methods": [{"name": "ffa", "grid": {"base.lr": 0.1}}]}, "needs a list of values"),
        ({"methods": [{"name": "ffa", "settings": {"base.lr": 1, "base": 2}}]}, "both a value and settings"),
        (
            {"methods": [{"name": "ffa", "grid": {name: list(range(99)) for name in "abcdef"}}]},
            "more than 1000",
        ),
        ({"dataset": "voc"}, "`dataset` must be a table"),
        ({"dataset": {"name": "voc"}}, "needs `novel` classes"),
        ({"dataset": {"name": "voc", "splits": [1], "novel": ["cat"]}}, "already names the classes"),
        ({"scoring": {"rule": "voc12"}}, "`scoring.rule` cannot be"),
        ({"paper_table": "fpd:9"}, "'fpd:figure5'"),
    ],
)
def test_validation_error_names_file_and_fix(tmp_path, keys, message):
    with pytest.raises(StudyError) as error_info:
        read_study(write_study(tmp_path / "mine.toml", **keys))
    assert message in str(error_info.value)
    assert "mine.toml" in str(error_info.value)


def test_toml_syntax_error_reports_line_number(tmp_path):
    with pytest.raises(StudyError, match="line 1"):
        parse_study(tmp_path, STUDY_TEXT.replace('"Café"', "“Café”").encode())


def test_oversized_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match="limit"):
        parse_study(tmp_path, b"#" * 2**21)


def test_every_paper_table_value_has_a_layout():
    assert set(get_args(PaperTable)) == {*LAYOUTS, "fpd:figure5"}


def test_only_the_tables_of_a_studys_own_methods_can_alter_it():
    study, _ = read_study("fpd-table2")
    without_tables = replace(study, settings={"paper": study.settings["paper"] | {"methods": {}}})
    assert is_altered(without_tables)
    assert not is_altered(replace(without_tables, methods=("meta_rcnn", "ffa")))


def test_paper_study_with_changed_settings_is_altered():
    study, _ = read_study("fpd-table3")
    assert not is_altered(study)
    assert not is_altered(replace(study, seeds=(7,), methods=("ffa", "tfa")))
    assert is_altered(replace(study, settings={"paper": {"base": {"steps": 10}}}))
    assert is_altered(replace(study, methods=({"name": "ffa", "settings": {"base": {"steps": 10}}},)))
