"""Verdicts on a family of paired differences: a test against zero, and an equivalence test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsodbench.analysis.stats.intervals import ALPHA, Difference, apply_holm_correction

VARIANCE_COLUMNS = ("unit_variance", "image_variance", "bootstrap_variance")
EQUIVALENT = "equivalent"


@dataclass(frozen=True)
class Decision:
    """Both p-values have Holm's correction, and are NaN for a test that was not run."""

    verdict: str  # "better", "worse", `EQUIVALENT` or "unresolved".
    p_value: float
    equivalence_p_value: float


def parse_difference(row: Mapping[str, Any]) -> Difference:
    """The difference of a row with the columns of `paired.csv`."""
    return Difference(row["difference"], row["units"], *(row[column] for column in VARIANCE_COLUMNS))


def describe_equivalence(margin: float) -> str:
    points = f"{100 * margin:g}"
    return f"no effect larger than {points} point{'s' * (points != '1')}"


def decide_verdicts(differences: Sequence[Difference | None], margin: float | None = None) -> list[Decision]:
    """One decision for each difference. None marks one that is not tested.

    A difference that is significant is better or worse, even if it is also within `margin`.
    """
    p_values = apply_holm_correction(np.array([x.compute_p_value() if x else np.nan for x in differences]))
    equivalence_p_values = apply_holm_correction(
        np.array([x.compute_equivalence_p_value(margin) if x and margin else np.nan for x in differences])
    )
    decisions = []
    for difference, p_value, equivalence_p_value in zip(
        differences, p_values, equivalence_p_values, strict=True
    ):
        verdict = EQUIVALENT if equivalence_p_value < ALPHA else "unresolved"
        if difference and p_value < ALPHA:
            verdict = "better" if difference.mean > 0 else "worse"
        decisions.append(Decision(verdict, p_value, equivalence_p_value))
    return decisions
