"""A rebuild preserves user files, and reports omit latencies measured under contention."""

import pandas as pd
import pytest
from checkout import ROOT
from report_cases import add_cost, edit_table, make_results

import fsodbench
from fsodbench.reports import build
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.findings import build_findings


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    monkeypatch.setattr(build, "render_study_figures", lambda study: [])


def test_rebuild_preserves_edited_and_user_files(tmp_path):
    add_cost(make_results(tmp_path))
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/ap50.csv").write_text("written before the report")
    build.write_report(tmp_path)
    for name in ("ap50.tex", "cost.tex"):
        (tmp_path / "tables" / name).write_text("edited")
    (tmp_path / "cost.csv").unlink()
    for _ in range(2):
        build.write_report(tmp_path)
    archived = {
        path.relative_to(tmp_path).as_posix(): path.read_text() for path in tmp_path.glob("archive/**/*.*")
    }
    assert archived == {
        "archive/report-1/tables/ap50.csv": "written before the report",
        "archive/report-2/tables/ap50.tex": "edited",
    }
    assert [path.read_text() for path in tmp_path.glob("tables/cost.*")] == ["edited"]


@pytest.mark.parametrize(
    ("columns", "is_shown"),
    [
        ({"seed": 0}, False),
        ({"seed": 0, "timed_alone": False}, False),
        ({"seed": 0, "timed_alone": True}, True),
        ({}, True),
    ],
)
def test_latency_is_shown_only_if_timed_alone(tmp_path, columns, is_shown):
    add_cost(results := make_results(tmp_path))
    edit_table(results, "cost", lambda cost: cost.assign(**columns))
    build.write_report(tmp_path)
    assert ("Images/s" in (tmp_path / "tables/cost.md").read_text()) == is_shown
    assert ("images a second" in str(build_findings(StudyResults(tmp_path)))) == is_shown
    assert fsodbench.load_results(tmp_path, "cost")["latency_ms"].notna().tolist() == [is_shown] * 2


def test_committed_studies_contain_no_contended_latency():
    paths = [path for path in ROOT.glob("reports/*/cost.csv") if path.parent.name != "cost"]
    assert paths
    for cost in map(pd.read_csv, paths):
        contended = cost.loc[cost.reindex(columns=["timed_alone"])["timed_alone"].ne(True)]
        assert contended[["latency_ms", "latency_p95_ms", "fps", "support_ms"]].isna().all(axis=None)
