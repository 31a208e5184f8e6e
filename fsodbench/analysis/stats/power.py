"""The power of the tests on a paired difference, and the number of units that a study needs.

Units are independent and normal, with the standard deviation `std`. The test images are treated as fixed.
"""

import math
from functools import cache

import numpy as np
from scipy.special import chdtri, ndtr, stdtrit

from fsodbench.analysis.stats.intervals import ALPHA, MAX_SEEDS
from fsodbench.types import Floats

TARGET_POWER = 0.8
_QUANTILE_COUNT = 2000


def convert_noise_to_std(mean_absolute_difference: float) -> float:
    """The standard deviation of a normal difference whose mean is zero."""
    return mean_absolute_difference * math.sqrt(math.pi / 2)


def _compute_thresholds(units: int, alpha: float) -> Floats:
    """The one-sided t-test's critical mean, in true standard errors, at even quantiles of its estimate."""
    variances = chdtri(units - 1, (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT) / (units - 1)
    return np.asarray(stdtrit(units - 1, 1 - alpha) * np.sqrt(variances))


def compute_detection_power(effect: float, std: float, units: int) -> float:
    """The probability of the verdict "better" if the true difference is `effect`."""
    return float(ndtr(effect * math.sqrt(units) / std - _compute_thresholds(units, ALPHA / 2)).mean())


def compute_equivalence_power(margin: float, std: float, units: int) -> float:
    """The probability that the equivalence test rejects if the true difference is zero."""
    half_widths = margin * math.sqrt(units) / std - _compute_thresholds(units, ALPHA)
    return float((2 * ndtr(half_widths.clip(min=0)) - 1).mean())


@cache
def compute_required_units(margin: float, std: float, power: float = TARGET_POWER) -> int | None:
    """The fewest units with that `power` both for a true difference of zero and for one of `margin`.

    None if `MAX_SEEDS` units are too few.
    """
    tests = (compute_detection_power, compute_equivalence_power)
    counts = range(2, MAX_SEEDS + 1)
    return next((units for units in counts if all(test(margin, std, units) >= power for test in tests)), None)
