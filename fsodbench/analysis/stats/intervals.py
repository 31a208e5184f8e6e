"""Confidence intervals for a paired difference, over shot sampling, base training and test images."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from fsodbench.types import Floats, Ints

ALPHA = 0.05
MAX_SEEDS = 1000


@dataclass(frozen=True)
class Difference:
    """A mean paired difference and its variance components.

    A unit is a seed or, where there are several base trainings, all the seeds that share one.
    """

    mean: float
    units: int
    unit_variance: float  # Of the mean, estimated between units; NaN with one unit.
    image_variance: float  # The test-image variance common to all units; independent of their count.
    bootstrap_variance: float  # The total test-image variance.

    @classmethod
    def from_seeds(cls, values: Floats, resamples: Floats, unit: Ints) -> Self:
        """From each seed's difference [n], the same on resampled test sets [n, D], and its unit [n]."""
        is_member = np.unique(unit)[:, None] == unit
        if len(is_member) < 2:
            return cls(float(values.mean()), 1, math.nan, math.nan, math.nan)
        unit_fraction = is_member.mean(axis=1, keepdims=True)

        def compute_cluster_variance(columns: Floats) -> Floats:
            # Bell and McCaffrey's cluster variance of a mean; s^2 / n when units are of equal size.
            deviation = is_member @ (columns - columns.mean(axis=0)) / len(values)
            return np.asarray((deviation**2 / (1 - unit_fraction)).sum(axis=0))

        total_variance = common_variance = 0.0
        resamples = resamples[:, ~np.isnan(resamples).any(axis=0)]
        if resamples.shape[1] > 1:
            noise = resamples - resamples.mean(axis=1, keepdims=True)
            total_variance = float(noise.mean(axis=0).var())
            # The variance between units already includes the image noise that differs between seeds.
            common_variance = max(total_variance - float(compute_cluster_variance(noise).mean()), 0.0)
        return cls(
            float(values.mean()),
            len(is_member),
            compute_cluster_variance(values[:, None]).item(),
            common_variance,
            total_variance,
        )

    @classmethod
    def from_images(cls, value: float, resamples: Floats, image_count: int) -> Self:
        """For two fixed sets of detections, where the test images are the only units."""
        resamples = resamples[~np.isnan(resamples)]
        has_variance = image_count > 1 and len(resamples) > 1
        return cls(
            value,
            image_count,
            float(resamples.var()) * image_count / (image_count - 1) if has_variance else math.nan,
            0.0,
            0.0,
        )

    def compute_margin(self, alpha: float = ALPHA) -> float:
        """Half the interval's width; NaN with one unit."""
        return float(self._compute_margins(np.array([alpha]), np.array([self.units]))[0])

    def compute_p_value(self) -> float:
        """The significance level at which the interval has an end at zero, found by bisection."""
        if math.isnan(self.mean + self.unit_variance):
            return math.nan
        if abs(self.mean) < 1e-12:
            return 1.0
        low, high = 0.0, 8.0  # As a normal deviate.
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if self.compute_margin(2 * ndtr(-middle)) < abs(self.mean) else (low, middle)
            )
        return float(2 * ndtr(-low))

    def compute_equivalence_p_value(self, margin: float) -> float:
        """The larger p-value of the two one-sided tests against -`margin` and `margin` (Schuirmann, 1987)."""
        distance = margin - abs(self.mean)
        tail = replace(self, mean=distance).compute_p_value() / 2
        return tail if distance > 0 else 1 - tail

    def estimate_required_units(self, alpha: float) -> int | None:
        """The unit count at which the interval would exclude zero, or None if that exceeds `MAX_SEEDS`."""
        units = np.arange(self.units + 1, MAX_SEEDS + 1)
        sufficient_units = units[self._compute_margins(np.array([alpha]), units) < abs(self.mean)]
        return int(sufficient_units[0]) if len(sufficient_units) else None

    def _compute_margins(self, alpha: Floats, units: Ints) -> Floats:
        # Each component has a separate quantile (Banerjee, 1961). Pooled degrees of freedom would make the
        # interval too narrow whenever two or three units happen to agree.
        t, z = stdtrit(units - 1, alpha / 2), ndtri(alpha / 2)
        unit_ratio = self.units / units
        squared_margin = t**2 * self.unit_variance * unit_ratio + z**2 * self.image_variance
        image_only_variance = (
            self.image_variance + (self.bootstrap_variance - self.image_variance) * unit_ratio
        )
        return np.asarray(np.sqrt(np.maximum(squared_margin, z**2 * image_only_variance)))


def apply_holm_correction(p_values: Floats) -> Floats:
    """Holm's step-down adjustment. NaN stays NaN and is not counted as a test."""
    order = np.argsort(p_values, kind="stable")[: np.count_nonzero(~np.isnan(p_values))]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
