"""The results in reports/ are consistent with each other and with the tables generated from them."""

import runpy
from types import SimpleNamespace

import pandas as pd
import pytest
from checkout import ROOT

from fsodbench.reports.tables.claims import CLAIMS


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/readme_tables.py")))


def test_generated_readme_regions_are_current(generator):
    region_names = []
    for page in generator.PAGES:
        text = page.read_text(encoding="utf-8")
        assert text == generator.update_regions(text), f"{page} is outdated; run `make tables`."
        region_names += [match[2] for match in generator.REGION_PATTERN.finditer(text)]
    assert sorted(region_names) == sorted(generator.TABLE_BUILDERS)


def test_each_ablation_row_is_evidence_for_its_claim(generator):
    for code, _, name, method, baseline in generator.ABLATIONS:
        rows = [
            row
            for compare in CLAIMS[code].comparisons
            for row in compare(generator.load_study(name), CLAIMS[code].margin)
        ]
        assert (method, baseline) in {(row["method"], row["baseline"]) for row in rows}


def test_manual_states_every_claim():
    manual = (ROOT / "docs/reports.md").read_text(encoding="utf-8")
    for code, claim in CLAIMS.items():
        assert f"| {code} | {claim.text} |" in manual


def test_runs_shared_between_studies_have_equal_scores():
    scores = pd.concat(
        pd.read_csv(path, dtype=str).merge(pd.read_csv(path.with_name("scores.csv"), dtype=str))
        for path in ROOT.glob("reports/scenes-*/keys.csv")
    )
    values = scores.dropna(subset="value").groupby(["key", "group", "size", "metric"])["value"]
    assert values.size().max() > 1 and values.nunique().max() == 1
