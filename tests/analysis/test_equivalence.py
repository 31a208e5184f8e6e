"""The equivalence test and the power calculation, against SciPy and simulation."""

import json

import numpy as np
import pytest
from detection_cases import OVERALL
from scipy import stats

import fsodbench
from fsodbench.analysis.stats.hypotheses import decide_verdicts
from fsodbench.analysis.stats.intervals import Difference
from fsodbench.analysis.stats.power import (
    compute_detection_power,
    compute_equivalence_power,
    compute_required_units,
    convert_noise_to_std,
)
from fsodbench.errors import UserError


def create_difference(values):
    values = np.array(values, float)
    return Difference.from_seeds(values, np.empty((len(values), 0)), np.arange(len(values)))


def compute_reference_p_value(values, margin):
    return np.maximum(
        stats.ttest_1samp(values, -margin, axis=-1, alternative="greater").pvalue,
        stats.ttest_1samp(values, margin, axis=-1, alternative="less").pvalue,
    )


@pytest.mark.parametrize("mean", [-3, -0.5, 0, 0.9, 2])
@pytest.mark.parametrize("units", [3, 15])
def test_p_value_equals_two_one_sided_t_tests(units, mean):
    values = np.random.default_rng(units).normal(mean, 1, units)
    expected = compute_reference_p_value(values, 1.0)
    assert create_difference(values).compute_equivalence_p_value(1.0) == pytest.approx(expected, rel=1e-5)


def test_test_image_variance_alone_gives_a_z_test():
    difference = Difference(0.5, 10, unit_variance=0.0, image_variance=0.25, bootstrap_variance=0.25)
    assert difference.compute_equivalence_p_value(1.5) == pytest.approx(stats.norm.sf(2), rel=1e-5)


def test_each_verdict_and_holm_correction_of_equivalence():
    samples = [[-0.1, 0, 0.1], [0.49, 0.5, 0.51], [-5.1, -5, -4.9], [-3, 0, 3], [0.0]]
    differences = [*map(create_difference, samples), None]
    decisions = decide_verdicts(differences, margin=1.0)
    assert [x.verdict for x in decisions] == ["equivalent", "better", "worse", *["unresolved"] * 3]
    # The second smallest of four p-values.
    assert decisions[0].equivalence_p_value == pytest.approx(3 * compute_reference_p_value(samples[0], 1.0))
    assert decide_verdicts(differences)[0].verdict == "unresolved"


@pytest.mark.parametrize(("units", "std"), [(3, 0.3), (5, 1.0), (15, 1.2)])
def test_power_equals_simulation_and_the_noncentral_t(units, std):
    values = np.random.default_rng(0).normal(0, std, (40_000, units))
    simulated = (compute_reference_p_value(values, 1.0) < 0.05).mean()
    assert compute_equivalence_power(1.0, std, units) == pytest.approx(simulated, abs=0.01)
    expected = stats.nct.sf(stats.t.isf(0.025, units - 1), units - 1, units**0.5 / std)
    assert compute_detection_power(1.0, std, units) == pytest.approx(expected, abs=1e-3)
    assert convert_noise_to_std(np.abs(values).mean()) == pytest.approx(std, rel=0.01)


def test_required_units_are_the_fewest_with_both_powers():
    units = compute_required_units(0.5, 1.0)
    for count, is_sufficient in ((units - 1, False), (units, True)):
        power = min(test(0.5, 1.0, count) for test in (compute_detection_power, compute_equivalence_power))
        assert (power >= 0.8) == is_sufficient


def test_compare_reports_equivalence_only_within_its_margin(results, run_cli):
    default, narrow, wide = (
        fsodbench.compare(results.directory, "good", "twin", margin=margin).query(OVERALL).iloc[0]
        for margin in (None, 0.001, 0.5)
    )
    assert (default.verdict, narrow.verdict, wide.verdict) == ("unresolved", "unresolved", "equivalent")
    assert "p_equivalence" not in default and narrow.p_equivalence > 0.05 > wide.p_equivalence
    arguments = ("compare", results.directory, "good", "twin", "--margin", 50)
    assert "no effect larger than 50 points for these base models" in run_cli(*arguments)[1]
    assert json.loads(run_cli(*arguments, "--json")[1])[0]["margin"] == 0.5


@pytest.mark.parametrize("margin", [0, -0.01, 2, float("nan")])
def test_margin_outside_the_unit_interval_is_rejected(results, margin):
    with pytest.raises(UserError, match="above 0 and below 100 points"):
        fsodbench.compare(results.directory, "good", "twin", margin=margin)
