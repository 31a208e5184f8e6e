"""A suite's mean and mean rank, on scores small enough to check by hand."""

import math

import pandas as pd
import pytest
from scipy import stats

from fsodbench.reports.tables.suite import summarise_suite


def summarise_values(values, suite_size):
    """`values` holds each seed's score by method, then by dataset."""
    rows = [
        {"dataset": dataset, "method": method, "source": "measured", "shots": 1, "seed": seed, "value": value}
        for method, by_dataset in values.items()
        for dataset, by_seed in by_dataset.items()
        for seed, value in enumerate(by_seed)
    ]
    return summarise_suite(pd.DataFrame(rows), suite_size).set_index("method")


def test_mean_rank_shares_ties_and_can_disagree_with_the_mean():
    values = {
        "a": {"w": [0.3], "x": [0.3], "y": [0.3], "z": [0.0]},
        "b": {"w": [0.2], "x": [0.2], "y": [0.3], "z": [0.9]},
    }
    summary = summarise_values(values, 4)
    assert summary["mean"].tolist() == pytest.approx([0.225, 0.4])
    assert summary["rank"].tolist() == [5.5 / 4, 6.5 / 4]
    assert not summary["partial"].any()
    assert summarise_values(values, 6)["partial"].all()


def test_method_that_lacks_a_dataset_has_no_mean_or_rank():
    summary = summarise_values({"a": {"x": [0.1], "y": [0.3]}, "b": {"x": [0.9]}}, 2)
    assert summary.loc["a", ["mean", "rank"]].tolist() == pytest.approx([0.2, 1])
    assert summary.loc["b", ["mean", "rank"]].isna().all()
    assert summary["datasets"].tolist() == [2, 1]


def test_interval_is_that_of_the_seed_means():
    row = summarise_values({"a": {"x": [0.40, 0.42, 0.47], "y": [0.60, 0.60, 0.61]}}, 2).loc["a"]
    expected = stats.ttest_1samp([0.50, 0.51, 0.54], 0).confidence_interval()
    assert (row["low"], row["high"]) == pytest.approx(tuple(expected))


def test_unequal_seeds_keep_equal_dataset_weights_and_give_no_interval():
    row = summarise_values({"a": {"x": [0.1, 0.2, 0.3], "y": [0.6, 0.6]}}, 2).loc["a"]
    assert row["mean"] == pytest.approx(0.4)
    assert math.isnan(row["low"])
