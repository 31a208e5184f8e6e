"""The claims' margins and planned base trainings, and the verdict "no effect larger than"."""

import pytest
from checkout import ROOT
from report_cases import edit_table, make_results

from fsodbench.analysis.compare import write_paired_differences
from fsodbench.bench.config.study import read_study
from fsodbench.reports.published import load_published_values
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.claims import CLAIMS
from fsodbench.reports.tables.verdicts import build_verdict_tables

DESIGNED_CODES = [code for code, claim in CLAIMS.items() if claim.design]
NULL = (-0.002, 0.0, 0.002)
NOISY = (-0.05, 0.0, 0.05)
GAIN = (0.098, 0.1, 0.102)


def get_claim_row(directory, code, offsets, base_seed_count=3, shots=(10,)):
    """The printed row of a claim, if each method's score is 0.5 plus its `offsets(shots)` by seed."""
    results = make_results(directory, tuple(offsets), shots=shots)

    def assign_scores(scores):
        keys = scores[["method", "shots", "seed"]].itertuples(index=False)
        values = [0.5 + offsets[method].get(shots, (0, 0, 0))[seed] for method, shots, seed in keys]
        return scores.assign(value=values, base_seed=scores["seed"] % base_seed_count)

    edit_table(results, "scores", assign_scores)
    write_paired_differences(results)
    return next(
        row.cells for row in build_verdict_tables([StudyResults(directory)])[0].rows if row.cells[0] == code
    )


@pytest.mark.parametrize(
    ("offsets", "base_seed_count", "expected"),
    [
        ({10: NULL}, 3, "no effect larger than 2.5 points"),
        ({10: NULL}, 2, "unresolved"),
        ({10: NOISY}, 3, "unresolved"),
        ({10: GAIN}, 3, "supported"),
        ({10: (0.08, 0.1, 0.12)}, 3, "supported"),  # p = 0.013: significant alone, but not among 8 rows.
        ({1: NOISY, 10: NULL}, 3, "unresolved"),
        ({1: GAIN, 10: NULL}, 3, "supported"),
    ],
)
def test_verdict_of_a_claim_with_one_comparison(tmp_path, offsets, base_seed_count, expected):
    row = get_claim_row(tmp_path, "F4", {"drd": {}, "ffa": offsets}, base_seed_count, tuple(offsets))
    assert row[2] == expected
    assert row[3].endswith(f"; {base_seed_count} of the 14 planned base trainings")


def test_verdict_counts_the_comparisons_without_an_effect(tmp_path):
    offsets = {"bcas": {10: GAIN}, "meta_rcnn": {}, "vfa_sampling": {10: (0.1, 0.1, 0.1)}}
    assert (
        get_claim_row(tmp_path, "F1", offsets)[2] == "no effect larger than 3.5 points in 1 of 2 comparisons"
    )


def test_planned_study_is_listed_first_and_the_others_are_exploratory(tmp_path):
    for directory_name, study_name in (("pilot", "voc-ablations"), ("renamed", "voc-claims")):
        write_paired_differences(make_results(tmp_path / directory_name, ("drd", "ffa"), name=study_name))
    table = build_verdict_tables([StudyResults(tmp_path / name) for name in ("pilot", "renamed")])[0]
    rows = table.data.query("claim == 'F4'")
    assert rows[["study", "exploratory"]].to_numpy().tolist() == [["renamed", False], ["pilot", True]]
    assert ["; exploratory" in table.rows[index].cells[3] for index in rows.index] == [False, True]


def test_effects_are_the_published_differences():
    published = load_published_values().query("shots == '10' and classes == 'novel'")
    published = published.assign(value=published["value"].astype(float) / 100)

    def select_values(source, table):
        return published[(published["source"] == source) & (published["table"] == table)]

    fpd_steps = select_values("fpd", "3")["value"].diff().tolist()[1:]
    by_size = select_values("xqsa", "1").pivot_table("value", "size", "method")
    xqsa_lead = by_size["XQSA"] - (by_size["FRW"] + by_size["DANA"]) / 2
    expected = dict(zip(("F1", "F2", "F3"), fpd_steps, strict=True)) | {
        "F4": select_values("fpd", "4")["value"].diff().iloc[-1],
        "X3": xqsa_lead["small"],
        "X4": -xqsa_lead["large"],
        "X5": select_values("xqsa", "2")["value"].diff().mean(),
    }
    assert {code: CLAIMS[code].design.effect for code in expected} == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("code", DESIGNED_CODES)
def test_design_is_documented_and_its_study_has_the_planned_base_trainings(code):
    claim = CLAIMS[code]
    planned = claim.compute_planned_base_seeds()
    study, _ = read_study(claim.design.study)
    assert len({study.get_base_seed(seed) for seed in study.seeds}) >= planned
    page = (ROOT / "docs" / "claims.md").read_text(encoding="utf-8")
    row_end = (
        f"| {100 * claim.design.noise:g} | {100 * claim.margin:g} | {planned} | `{claim.design.study}` |"
    )
    assert any(line.startswith(f"| {code} |") and line.endswith(row_end) for line in page.splitlines()), (
        row_end
    )
