"""Verdicts on the papers' claims, the noise floor, and ScaleMix's comparisons."""

import numpy as np
import pytest
from report_cases import add_cost, add_overlap, add_paired, edit_table, make_results

from fsodbench.analysis.compare import write_paired_differences
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.verdicts import build_verdict_tables


def get_verdicts(*studies):
    data = build_verdict_tables([StudyResults(results.directory) for results in studies])[0].data
    return dict(zip(data["claim"], data["verdict"], strict=True))


def get_printed_rows(results, name):
    return [
        list(row.cells)
        for table in build_verdict_tables([StudyResults(results.directory)])
        if table.name == name
        for row in table.rows
    ]


def make_five_seed_results(directory, methods, base_seed_count=3, **info):
    """Write five seeds, assigned to base trainings round-robin as in a study."""
    results = make_results(directory, methods, seeds=(0, 1, 2, 3, 4), **info)
    edit_table(results, "scores", lambda scores: scores.assign(base_seed=scores["seed"] % base_seed_count))
    return results


@pytest.mark.parametrize(
    ("methods", "paired", "base_seeds", "expected"),
    [
        (("drd", "ffa"), "better", 3, "supported"),
        (("ffa", "drd"), "better", 3, "contradicted"),
        (("drd", "ffa"), "unresolved", 3, "unresolved"),
        (("drd", "ffa"), "better", 2, "unresolved"),
        (("ffa", "drd"), "better", 2, "unresolved"),
        (("meta_rcnn", "ffa"), "better", 3, "not run"),
    ],
)
def test_training_claim_requires_three_base_trainings(tmp_path, methods, paired, base_seeds, expected):
    results = make_results(tmp_path, methods)
    add_paired(results, paired, base_seeds)
    verdicts = get_verdicts(results)
    assert verdicts.pop("F4") == expected
    assert len(verdicts) == 12 and set(verdicts.values()) == {"not run"}


def test_runs_shared_between_studies_count_once(tmp_path):
    studies = []
    for name, seed_count, key_prefix in [
        ("subset", 3, "a"),
        ("superset", 5, "a"),
        ("copy", 5, "a"),
        ("independent", 3, "b"),
    ]:
        results = make_results(tmp_path / name, ("drd", "ffa"), seeds=tuple(range(seed_count)))
        add_paired(results, base_seeds=3)
        runs = results.read_table("scores")[["method", "split", "shots", "seed"]].drop_duplicates()
        results.write_table("keys", runs.assign(key=key_prefix + runs["method"] + runs["seed"].astype(str)))
        studies.append(StudyResults(results.directory))
    for table in build_verdict_tables(studies):
        assert table.data.query("claim == 'F4'")["study"].tolist() == ["superset", "independent"]


def test_claim_with_untested_comparison_is_not_supported(tmp_path):
    incomplete = make_results(tmp_path / "incomplete", ("frw", "xqsa"))
    complete = make_results(tmp_path / "complete", ("frw", "dana", "xqsa"))
    add_paired(incomplete, base_seeds=3)
    add_paired(complete, base_seeds=3)
    assert (get_verdicts(incomplete)["X3"], get_verdicts(incomplete)["X4"]) == ("unresolved", "contradicted")
    assert get_verdicts(complete)["X3"] == "supported"


@pytest.mark.parametrize(
    ("info", "expected"),
    [({}, "supported"), ({"demonstration": True}, "not run"), ({"protocol": {"dev": True}}, "not run")],
)
def test_cost_claim_excludes_demonstration_and_dev_studies(tmp_path, info, expected):
    results = make_results(tmp_path, ("ffa", "drd"), **info)
    add_cost(results)
    assert get_verdicts(results)["F5"] == expected


def test_size_gap_is_relative_to_training_on_all_labels(tmp_path):
    results = make_results(tmp_path, ("xqsa",), shots=(10, "all"))
    scores = results.read_table("scores")
    drop = (0.10 + 0.01 * scores["seed"]) * (scores["shots"].eq(10) & scores["size"].eq("small"))
    results.write_table("scores", scores.assign(value=scores["value"] - drop))
    assert get_verdicts(results)["X1"] == "unresolved"
    edit_table(results, "scores", lambda scores: scores.assign(base_seed=scores["seed"]))
    assert get_verdicts(results)["X1"] == "supported"
    evidence = build_verdict_tables([StudyResults(tmp_path)])[1].data
    np.testing.assert_allclose(evidence[["difference", "high"]], [[0.11, 0.1348]], atol=1e-4)


def test_size_gap_excludes_zero_shot_runs(tmp_path):
    make_five_seed_results(tmp_path, ("xqsa",), shots=(0, 10, "all"))
    assert build_verdict_tables([StudyResults(tmp_path)])[1].data["shots"].tolist() == [10]


@pytest.mark.parametrize(("base_seed_count", "expected"), [(3, "supported"), (2, "unresolved")])
def test_five_seeds_over_three_base_trainings_resolve_a_claim(tmp_path, base_seed_count, expected):
    results = make_five_seed_results(tmp_path, ("drd", "ffa"), base_seed_count)
    edit_table(
        results,
        "scores",
        lambda scores: scores.assign(
            value=scores["value"] + 1e-4 * scores["seed"] * (scores["method"] == "ffa")
        ),
    )
    write_paired_differences(results)
    assert get_verdicts(results)["F4"] == expected
    # The directory has no detections, so the test images cannot be resampled.
    basis = f"10 shots, 5 seeds, {base_seed_count} base trainings, test images fixed"
    assert get_printed_rows(results, "claims_evidence")[0][3] == basis


def test_basis_omits_fixed_images_if_interval_covers_them(tmp_path):
    results = make_results(tmp_path, ("drd", "ffa"))
    add_paired(results, base_seeds=3)
    assert get_printed_rows(results, "claims_evidence")[0][3] == "10 shots, 3 seeds, 3 base trainings"


def test_size_gap_uses_only_runs_with_all_labels_counterpart(tmp_path):
    results = make_five_seed_results(tmp_path, ("frw", "dana", "xqsa"), shots=(10, "all"))
    scores = results.read_table("scores")
    scores["value"] -= (0.10 + 0.01 * scores["seed"]) * (scores["shots"].eq(10) & scores["size"].eq("small"))
    is_missing = scores["shots"].eq("all") & (scores["method"].eq("dana") | (scores["seed"] > 2))
    results.write_table("scores", scores[~is_missing])
    assert [row[2:] for row in get_printed_rows(results, "claims_evidence")] == [
        [
            f"Size gap of {name} over that with all labels",
            "10 shots, 3 seeds, 3 base trainings, test images fixed",
            "+11.0 [+8.5, +13.5]",
            "supported",
        ]
        for name in ("FRW", "XQSA")
    ]
    assert StudyResults(tmp_path).main_settings == [("1", 10)]


@pytest.mark.parametrize(
    ("overlaps", "result", "expected"),
    [
        ((0.30, 0.32, 0.34), "32.0% [27.0, 37.0]", "supported"),
        ((0.96, 0.98, 1.00), "98.0% [93.0, 100.0]", "contradicted"),
        ((0.44, 0.46, 0.48), "46.0% [41.0, 51.0]", "unresolved"),
        ((0.30,), "30.0%", "unresolved"),
    ],
)
def test_query_overlap_is_tested_against_one_half(tmp_path, overlaps, result, expected):
    results = make_results(tmp_path, ("ffa",))
    edit_table(results, "scores", lambda scores: scores.assign(base_seed=scores["seed"] % len(overlaps)))
    add_overlap(results, overlaps)
    assert get_printed_rows(results, "claims_evidence")[0][-2:] == [f"{result}; 25.0% by chance", expected]


def test_repeated_method_gives_noise_floor_for_evidence(tmp_path):
    results = make_results(tmp_path, ("drd", "ffa", "again"), repeats={"again": "ffa"})
    scores = results.read_table("scores")
    scores["value"] += scores["seed"].map({0: -0.08, 1: -0.05, 2: -0.02}) * (scores["method"] == "again")
    results.write_table("scores", scores)
    write_paired_differences(results)
    # The repeat differs by -3, 0 and 3 points.
    assert get_printed_rows(results, "noise_floor")[0][3:] == [
        "+0.0 [\N{MINUS SIGN}7.5, +7.5]",
        "2.0",
        "unresolved",
    ]
    assert get_printed_rows(results, "claims_evidence")[0][-2] == "2.0"


def test_scalemix_comparisons_have_separate_table_with_gmacs(tmp_path):
    results = make_results(tmp_path, ("frw", "xqsa", "scalemix"))
    add_paired(results)
    add_cost(results)
    assert [(row[1], *row[3:]) for row in get_printed_rows(results, "own_comparisons")] == [
        (f"ScaleMix over {baseline}, {size} objects", gain, "better", f"6.00 against {gmacs}")
        for size in ("small", "large")
        for baseline, gain, gmacs in (
            ("FRW", "+10.0 [+8.0, +12.0]", "4.00"),
            ("XQSA", "+5.0 [+3.0, +7.0]", "5.00"),
        )
    ]
    assert "ScaleMix" not in str(get_printed_rows(results, "claims_evidence"))
