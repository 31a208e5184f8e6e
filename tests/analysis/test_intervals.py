"""Confidence intervals and the bootstrap. `pytest -m slow -s` on this file prints the coverage simulation."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from detection_cases import GROUPS, make_image_set, make_perfect_detections, sample_detections, sample_truth
from scipy import stats

import fsodbench
from fsodbench.analysis.metrics.matching import Convention, match_detections
from fsodbench.analysis.metrics.precision import compute_average_precision, compute_weighted_precision
from fsodbench.analysis.stats.bootstrap import compute_group_precision, sample_image_weights
from fsodbench.analysis.stats.intervals import Difference, apply_holm_correction
from fsodbench.types import Detections, Objects

IMAGE_COUNT = 200
WEIGHTS = np.hstack(list(sample_image_weights(IMAGE_COUNT))) / IMAGE_COUNT


def simulate_coverage(trials, seeds, image_noise, base_seeds, common_fraction):
    """The fraction of 95% intervals that contain a true difference of zero.

    Shot noise is 1, as is base-training noise where there are base seeds. `common_fraction` of the image
    variance is common to all seeds, and the rest is sampled for each seed.
    """
    rng = np.random.default_rng([seeds, image_noise, base_seeds, int(10 * common_fraction)])
    unit = np.arange(seeds) % (base_seeds or seeds)
    covered = 0
    for _ in range(trials):
        by_image = np.sqrt(common_fraction) * rng.normal(size=IMAGE_COUNT) + np.sqrt(
            1 - common_fraction
        ) * rng.normal(size=(seeds, IMAGE_COUNT))
        by_seed = rng.normal(size=seeds) + (rng.normal(size=base_seeds)[unit] if base_seeds else 0)
        gains = by_seed[:, None] + image_noise * np.sqrt(IMAGE_COUNT) * by_image
        difference = Difference.from_seeds(gains.mean(axis=1), gains @ WEIGHTS, unit)
        covered += abs(difference.mean) <= difference.compute_margin()
    return covered / trials


@pytest.mark.parametrize(
    ("seeds", "image_noise", "base_seeds", "common_fraction"), [(3, 3, 0, 1), (10, 3, 0, 0), (5, 1, 3, 0.5)]
)
def test_interval_coverage_is_near_nominal(seeds, image_noise, base_seeds, common_fraction):
    assert (
        0.93
        <= simulate_coverage(1000, seeds, image_noise, base_seeds, common_fraction)
        <= (0.98 if seeds == 10 else 1)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "base_seeds"), list(product([3, 5, 10], [0, 2, 3])))
def test_interval_coverage_is_near_nominal_in_every_setting(seeds, base_seeds):
    settings = [(0, 1), *product([1, 3], [1, 0.5, 0])]
    covered = [
        simulate_coverage(2000, seeds, noise, base_seeds, common_fraction)
        for noise, common_fraction in settings
    ]
    print(
        f"\nseeds {seeds}, base seeds {base_seeds}:",
        *(f"{setting}: {fraction:.1%}" for setting, fraction in zip(settings, covered, strict=True)),
    )
    assert min(covered) >= 0.935  # A type I error rate of at most 6.5%.
    assert seeds < 10 or base_seeds or max(covered) <= 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("objects", "classes"), [(480, 4), (40, 20)])
def test_type_1_error_rate_is_bounded_for_equal_detectors(objects, classes):
    has_verdict = []
    for trial in range(2000):
        rng = np.random.default_rng(trial)
        truth = sample_truth(rng, objects=objects, classes=tuple(map(str, range(classes))))
        pair = [sample_detections(rng, truth, false_positives=objects) for _ in range(2)]
        has_verdict.append((fsodbench.compare_files(truth, *pair)["verdict"] != "unresolved").any())
    print(f"\nat least one row has a verdict in {np.mean(has_verdict):.1%} of trials")
    assert np.mean(has_verdict) <= 0.065


def test_variance_is_not_underestimated_with_two_objects_per_class():
    # With one object per image and no false positives, AP is recall: the mean of 60 Bernoulli trials.
    truth = make_image_set(
        Objects.of(range(60), np.arange(60) // 2, [[0, 0, 9, 9]] * 60), map(str, range(30)), 60
    )
    rng = np.random.default_rng(0)
    variances = []
    for _ in range(10):
        pair = [make_perfect_detections(truth)[rng.random(60) < 0.5] for _ in range(2)]
        variances.append(fsodbench.compare_files(truth, *pair, rule="voc")["unit_variance"][0])
    assert 1 <= np.mean(variances) / (2 * 0.25 / 60) < 2


def test_interval_equals_paired_t_test_without_image_noise():
    gains = np.array([0.02, 0.05, -0.01, 0.03])
    difference = Difference.from_seeds(gains, np.zeros((4, 9)), np.arange(4))
    reference = stats.ttest_1samp(gains, 0)
    assert difference.compute_p_value() == pytest.approx(reference.pvalue)
    assert difference.mean + difference.compute_margin() == pytest.approx(
        reference.confidence_interval().high
    )
    required_units = difference.estimate_required_units(0.05)
    margins = [
        stats.t.ppf(0.975, n - 1) * gains.std(ddof=1) / n**0.5 for n in (required_units - 1, required_units)
    ]
    assert margins[0] > gains.mean() > margins[1]


def test_seeds_of_one_base_training_form_one_unit():
    gains = np.array([0.02, 0.05, -0.01, 0.03, 0.04, 0.00])
    difference = Difference.from_seeds(gains, np.zeros((6, 9)), np.arange(6) % 3)
    assert difference.compute_p_value() == pytest.approx(
        stats.ttest_1samp(gains.reshape(2, 3).mean(axis=0), 0).pvalue
    )


def test_more_seeds_do_not_reduce_image_variance():
    noise = np.random.default_rng(0).normal(0, 0.02, 1000)
    difference = Difference.from_seeds(np.full(3, 0.01), np.tile(noise, (3, 1)), np.arange(3))
    assert difference.compute_margin() == pytest.approx(1.96 * noise.std(), rel=1e-3)
    assert difference.estimate_required_units(0.05) is None


def test_holm_correction_matches_closed_form():
    np.testing.assert_allclose(
        apply_holm_correction(np.array([0.04, np.nan, 0.01, 0.03, 0.9])), [0.09, np.nan, 0.04, 0.09, 0.9]
    )


@pytest.mark.parametrize("rule", ["coco", "voc07", "voc"])
def test_weighting_an_image_equals_repeating_it(rule):
    rng = np.random.default_rng(0)
    truth = sample_truth(rng, images=12, objects=90, crowd=0.1)
    detections = sample_detections(rng, truth, false_positives=40)
    convention = Convention(rule)
    weights = next(sample_image_weights(12, 9))
    matches = match_detections(truth, detections, convention)
    weighted = compute_weighted_precision(matches, weights)
    for resample, counts in enumerate(weights.T.astype(int)):
        source = np.repeat(np.arange(12), counts)

        def repeat_images(rows, row_type, source=source):
            parts = [rows[rows.image == image] for image in source]
            return row_type.concatenate(
                [replace(part, image=np.full(len(part), i)) for i, part in enumerate(parts)]
            )

        copy = match_detections(
            replace(truth, objects=repeat_images(truth.objects, Objects)),
            repeat_images(detections, Detections),
            convention,
        )
        np.testing.assert_allclose(weighted[..., resample], compute_average_precision(copy), atol=1e-12)
    assert compute_group_precision(matches, GROUPS, weights).shape == (2, 4, 2, 9)
