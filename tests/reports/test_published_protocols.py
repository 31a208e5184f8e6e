"""Published scores beside a study's, where the study runs their protocol."""

import re

import pandas as pd
import pytest
from report_cases import get_paper_split, make_results

import fsodbench
from fsodbench.reports.published_protocols import PROTOCOLS, load_published_methods
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.protocols import build_protocol_overview, build_protocol_tables

UODD_SPLIT = {"base": (), "novel": ("scallop", "seacucumber", "seaurchin")}


def make_study(directory, split, object_counts, shots, protocol, **info):
    protocol = {"shot_source": "published shot files"} | protocol
    results = make_results(directory, ("ffa",), shots, protocol=protocol, splits={"1": split}, **info)
    scores = results.read_table("scores")
    results.write_table("scores", scores.assign(objects=scores["group"].map(object_counts)))
    return StudyResults(directory)


def make_uodd_study(directory, object_count=3218, shots=(1, 10), **protocol):
    counts = {"base": 0, "novel": object_count}
    return make_study(directory, UODD_SPLIT, counts, shots, {"test_count": 506} | protocol)


def make_nwpu_study(directory):
    protocol = {"test_count": 163, "rule": "voc07"}
    counts = {"base": 616, "novel": 426}
    return make_study(directory, get_paper_split("nwpu"), counts, (3,), protocol, pretraining={"ffa": "detr"})


def test_published_scores_equal_the_specification(get_shared_path):
    text = get_shared_path("spec/protocols.md").read_text(encoding="utf-8")
    tables = text.partition("Starting points")[0] + text.partition("## NWPU")[2]
    expected = [
        (line.split("|")[1].strip(" *"), cells)
        for line in tables.splitlines()
        if line.startswith("|") and (cells := re.findall(r"\d+\.\d+(?: / \d+\.\d+)+", line))
    ]
    actual = [
        (method.name, [" / ".join(scores.values()) for scores in method.scores.values()])
        for method in load_published_methods()
    ]
    assert actual == expected


@pytest.mark.parametrize("protocol", PROTOCOLS[:2], ids=lambda protocol: protocol.key)
def test_counts_equal_those_of_the_test_file(protocol, get_shared_path):
    result = fsodbench.score(get_shared_path(f"data/cd_fsod/{protocol.key}/annotations/test.json"), [])
    expected = protocol.test_count, protocol.class_counts[1], protocol.object_counts[1]
    assert (result["images"], len(result["per_class"]), result["objects"]) == expected


def test_table_separates_measured_and_published_rows(tmp_path):
    (table,) = build_protocol_tables(make_uodd_study(tmp_path, shots=(0, 1, 10)))
    rows = {row.cells[0]: row.cells[1:] for row in table.rows}
    assert table.header[3:] == ["0 shots", "1 shot", "5 shots", "10 shots", "Seeds"]
    assert rows["FFA"] == ["measured", "dinov2", "20.5 ± 1.2", "21.0 ± 1.2", "not run", "25.5 ± 1.2", "3"]
    assert rows["CD-ViTO"] == ["published [1, 2]", "DINOv2-L, COCO", "", "3.1", "6.8", "7.0", ""]
    assert all(text in " ".join(table.notes) for text in ("2602.03137", "Xiong (2023)", "on the test file"))
    assert "2511.18031" not in " ".join(table.notes)
    assert table.data["source"].value_counts().to_dict() == {"published": 36, "measured": 3}
    assert table.data.query("method == 'ETS' and shots == 5")["mean"].item() == pytest.approx(0.286)


@pytest.mark.parametrize(
    "override",
    [
        {"test_count": 505},
        {"object_count": 3217},
        {"dev": True},
        {"rule": "voc07"},
        {"max_detections": None},
        {"shot_source": "drawn by seed"},
        {"shot_source": "novel classes' lists in vhr10"},
    ],
    ids=str,
)
def test_another_test_set_or_protocol_gets_no_published_rows(tmp_path, override):
    study = make_uodd_study(tmp_path, **override)
    assert build_protocol_tables(study) == []
    assert build_protocol_overview([study]) is None


def test_overview_has_a_column_for_each_protocol_and_each_rows_pretraining(tmp_path):
    studies = [make_nwpu_study(tmp_path / "nwpu"), make_uodd_study(tmp_path / "uodd")]
    table = build_protocol_overview(studies, ["ffa"], main_only=True)
    rows = {row.cells[0]: row.cells[1:] for row in table.rows}
    assert table.header[3:] == ["UODD, AP at 1 / 5 / 10 shots", "NWPU, novel AP50 at 3 / 5 / 10 / 20 shots"]
    assert rows["FFA"][:3] == ["measured", "dinov2; detr", "21.0 / not run / 25.5"]
    assert rows["SAE-FSDet"] == ["published [3]", "ResNet-101", "", "57.96 / 59.40 / 71.02 / 85.08"]
    assert "FSOD-VFM" in rows and "TFA" not in rows


def test_tables_state_the_shot_source_and_fixed_shots(tmp_path):
    protocol = {"test_count": 506, "shot_source": "lists in mine"}
    study = make_study(tmp_path, UODD_SPLIT, {"base": 0, "novel": 3218}, (1,), protocol, has_fixed_shots=True)
    for table in (*build_protocol_tables(study), build_protocol_overview([study])):
        notes = " ".join(table.notes)
        assert "lists in mine" in notes and "training only" in notes


def test_study_and_suite_reports_show_the_published_rows(tmp_path):
    make_uodd_study(tmp_path / "uodd", shots=(10,))
    fsodbench.write_report(tmp_path)
    for directory in (tmp_path, tmp_path / "uodd"):
        assert "CD-ViTO" in (directory / "index.html").read_text(encoding="utf-8")
        assert set(pd.read_csv(directory / "tables/published.csv")["source"]) == {"measured", "published"}
