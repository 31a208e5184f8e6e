"""The claims of the two papers, and the evidence for each in a study's stored results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from math import isnan

import numpy as np
import pandas as pd

from fsodbench.analysis.metrics.sizes import MIN_OBJECTS
from fsodbench.analysis.stats.hypotheses import (
    EQUIVALENT,
    decide_verdicts,
    describe_equivalence,
    parse_difference,
)
from fsodbench.analysis.stats.intervals import Difference
from fsodbench.analysis.stats.power import TARGET_POWER, compute_required_units, convert_noise_to_std
from fsodbench.analysis.stats.scopes import format_scope, has_fixed_images
from fsodbench.reports.formatting import (
    Record,
    format_count,
    format_difference,
    format_number,
    format_points,
    format_size_bin,
)
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.study import StudyResults

MIN_BASE_SEEDS = 3
MAX_OVERLAP = 0.5  # The midpoint of disjoint and identical maps; fixed before any overlap was measured.
SUPPORTED = "supported"
CONTRADICTED = "contradicted"
UNRESOLVED = "unresolved"
# Indices into `StudyResults.sizes`.
ALL_SIZES = 0
SMALLEST_SIZE = 1
LARGEST_SIZE = -1

# The noise floors from which the designs were fixed: FFA's on the VOC subset, and XQSA's on the scenes.
_VOC_NOISE = 0.024
_SCENES_NOISE = 0.006

# Yields a row of evidence for each setting. The second argument is the claim's equivalence margin.
Comparison = Callable[[StudyResults, float | None], Iterator[Record]]


@dataclass(frozen=True)
class Design:
    """How a claim about novel AP50 is tested. Changing it after a run invalidates that run's verdict."""

    study: str
    noise: float
    effect: float | None = None  # The mean published difference at 10 shots, if the paper gives one.

    @property
    def margin(self) -> float:
        """The larger of `effect` and `noise`, to the nearest half point."""
        return round(200 * max(self.effect or 0, self.noise)) / 200


@dataclass(frozen=True)
class Claim:
    """A claim is supported if all its comparisons are."""

    text: str
    comparisons: Sequence[Comparison]
    design: Design | None = None

    @property
    def margin(self) -> float | None:
        return self.design.margin if self.design else None

    def is_exploratory(self, study: StudyResults) -> bool:
        """Whether the claim's design names another study than `study`."""
        return self.design is not None and self.design.study != study.info.name

    def compute_planned_base_seeds(self) -> int | None:
        """The base trainings, with one seed each, that resolve all its comparisons with `TARGET_POWER`."""
        if self.design is None:
            return None
        power = TARGET_POWER ** (1 / len(self.comparisons))
        units = compute_required_units(self.design.margin, convert_noise_to_std(self.design.noise), power)
        return units and max(units, MIN_BASE_SEEDS)


def select_differences(study: StudyResults, method: str, baseline: str, size_index: int) -> Iterator[Record]:
    """Yield the paired difference in novel AP50 on `study.sizes[size_index]`, except at `shots="all"`."""
    if {method, baseline} & study.imported_methods or (size_index != ALL_SIZES and len(study.sizes) < 3):
        return
    size = study.sizes[size_index]
    paired = select_rows(
        study.paired_differences, method=method, baseline=baseline, group="novel", size=size, metric="ap50"
    )
    for row in to_records(paired.dropna(subset="difference")):
        score = study.get_score(method, (row["split"], row["shots"]), size=size)
        if row["shots"] != "all" and score:
            description = f"{study.styles[method].name} over {study.styles[baseline].name}"
            if size_index != ALL_SIZES:
                description += f", {format_size_bin(size)}"
            row |= {"too_few": score["too_few"], "paired_verdict": row["verdict"]}
            yield _add_description(study, row | {"method_name": study.styles[method].name}, description)


def _add_description(study: StudyResults, row: Record, description: str) -> Record:
    basis = [
        study.format_setting((row["split"], row["shots"])),
        format_count(row["seeds"], "seed"),
        format_count(row["base_seeds"], "base training"),
    ]
    if row["too_few"]:
        basis.append("too few objects")
    if has_fixed_images(row.get("scope", "")):
        basis.append("test images fixed")
    return row | {"comparison": description, "result": format_difference(row), "basis": ", ".join(basis)}


def _add_claim_verdicts(evidence: Iterable[Record], margin: float | None) -> Iterator[Record]:
    """Test the rows of one comparison, which are Holm's family, given enough base trainings and objects."""
    rows = list(evidence)
    differences = [
        parse_difference(row) if row["base_seeds"] >= MIN_BASE_SEEDS and not row["too_few"] else None
        for row in rows
    ]
    verdicts = {"better": SUPPORTED, "worse": CONTRADICTED}
    if margin:
        verdicts[EQUIVALENT] = describe_equivalence(margin)
    for row, difference, decision in zip(
        rows, differences, decide_verdicts(differences, margin), strict=True
    ):
        # A `paired.csv` without variance columns has only its own verdict, whose family is larger.
        verdict = (
            row.get("verdict", UNRESOLVED) if difference and isnan(decision.p_value) else decision.verdict
        )
        yield row | {"verdict": verdicts.get(verdict, UNRESOLVED)}


def _compare_accuracy(
    method: str, baseline: str, size_index: int, study: StudyResults, margin: float | None
) -> Iterator[Record]:
    return _add_claim_verdicts(select_differences(study, method, baseline, size_index), margin)


def _compute_mean_effects(runs: pd.DataFrame, margin: float | None) -> Iterator[Record]:
    """Test the mean of `value` against zero for each method and setting. A positive mean favours the claim.

    Base trainings are the sampling units, as in `paired.csv`.
    """
    rows: list[Record] = []
    for _, group in runs.dropna(subset="value").groupby(["method", "split", "shots"], sort=False):
        by_seed = group.groupby("seed")[["value", "base_seed"]].mean()
        effect = Difference.from_seeds(
            by_seed["value"].to_numpy(), np.empty((len(by_seed), 0)), by_seed["base_seed"].to_numpy()
        )
        rows.append(
            to_records(group[["method", "split", "shots"]])[0]
            | asdict(effect)
            | {
                "difference": effect.mean,
                "low": effect.mean - effect.compute_margin(),
                "high": effect.mean + effect.compute_margin(),
                "seeds": len(by_seed),
                "base_seeds": effect.units,
                "too_few": group["too_few"].any(),
                "scope": format_scope(fixed_models=False, fixed_images=True),
            }
        )
    return _add_claim_verdicts(rows, margin)


def _compare_query_overlap(study: StudyResults, margin: float | None) -> Iterator[Record]:
    """Test whether the attention overlap of FFA's feature queries is below `MAX_OVERLAP`."""
    run_columns = ["method", "split", "shots", "seed"]
    dtypes = dict.fromkeys(run_columns, object)  # An empty table's columns have no dtype to merge on.
    runs = select_rows(study.get_table("scores"), method="ffa")[[*run_columns, "base_seed"]].drop_duplicates()
    rows = study.get_table("query_overlap").astype(dtypes).merge(runs.astype(dtypes))
    rows = rows.loc[rows["shots"] != "all"]
    description = f"Attention overlap of two of FFA's feature queries is under {MAX_OVERLAP:.0%}"
    for row in _compute_mean_effects(rows.assign(value=MAX_OVERLAP - rows["overlap"], too_few=False), margin):
        mean, low, high = (
            format_points(min(max(MAX_OVERLAP - row[key], 0), 1)) for key in ("difference", "high", "low")
        )
        interval = f" [{low}, {high}]" * (row["base_seeds"] > 1)
        chance = select_rows(rows, split=row["split"], shots=row["shots"])["chance"].mean()
        evidence = _add_description(study, row, description)
        yield evidence | {"result": f"{mean}%{interval}; {format_points(chance)}% by chance"}


def _compare_macs(study: StudyResults, margin: float | None) -> Iterator[Record]:
    costs = study.get_table("cost").dropna(subset="gmacs")
    pairs = select_rows(costs, method="ffa").merge(
        select_rows(costs, method="drd"),
        on=["split", "shots", "classes", "height", "width", "proposals"],
        suffixes=("_ffa", "_drd"),
    )
    for row in to_records(pairs.drop_duplicates(["classes", "height", "width"])):
        yield {
            "comparison": "GMACs of FFA and DRD",
            "verdict": SUPPORTED if row["gmacs_ffa"] < row["gmacs_drd"] else CONTRADICTED,
            "result": " against ".join(format_number(row[key], ".2f") for key in ("gmacs_ffa", "gmacs_drd")),
            "basis": f"{format_number(row['classes'], '.0f')} classes",
            "difference": row["gmacs_ffa"] - row["gmacs_drd"],
        }


def _compare_size_gaps(study: StudyResults, margin: float | None) -> Iterator[Record]:
    """Test whether large-object minus small-object AP is greater at K >= 1 shots than with all labels."""
    if "all" not in study.shots or len(study.sizes) < 3:
        return
    scores = select_rows(study.get_table("scores"), group="novel", metric="ap50", source="measured")
    scores = scores.loc[~scores["method"].isin(study.info.repeats)]
    run_columns = ["method", "dataset", "split", "seed", "base_seed"]
    small, large = (select_rows(scores, size=study.sizes[index]) for index in (SMALLEST_SIZE, LARGEST_SIZE))
    gaps = large.merge(small, on=[*run_columns, "shots"], suffixes=("_large", "_small"))
    gaps = gaps.assign(
        gap=gaps["value_large"] - gaps["value_small"],
        too_few=gaps[["objects_large", "objects_small"]].min(axis=1) < MIN_OBJECTS,
    )
    pairs = gaps.loc[~gaps["shots"].isin([0, "all"])].merge(
        select_rows(gaps, shots="all")[[*run_columns, "gap"]], on=run_columns, suffixes=("", "_all_labels")
    )
    for row in _compute_mean_effects(pairs.assign(value=pairs["gap"] - pairs["gap_all_labels"]), margin):
        description = f"Size gap of {study.styles[row['method']].name} over that with all labels"
        yield _add_description(study, row, description)


def _build_comparisons(*pairs: tuple[str, str], size_index: int = ALL_SIZES) -> list[Comparison]:
    """Return, for each (method, baseline), the comparison that favours a claim if the method is better."""
    return [partial(_compare_accuracy, method, baseline, size_index) for method, baseline in pairs]


_design_voc = partial(Design, "voc-claims", _VOC_NOISE)
_design_scenes = partial(Design, "scenes-claims", _SCENES_NOISE)
_SMALL_OBJECT_EFFECT = 0.030  # X3's. It also serves X1 and X2, for which XQSA's authors give no number.

CLAIMS = {
    "F1": Claim(
        "B-CAS beats class-specific sampling and VFA's random sampling",
        _build_comparisons(("bcas", "meta_rcnn"), ("bcas", "vfa_sampling")),
        _design_voc(0.035),
    ),
    "F2": Claim("NLF adds to B-CAS", _build_comparisons(("bcas_nlf", "bcas")), _design_voc(0.014)),
    "F3": Claim("FFA adds to B-CAS and NLF", _build_comparisons(("ffa", "bcas_nlf")), _design_voc(0.021)),
    "F4": Claim(
        "FFA is more accurate than direct matching", _build_comparisons(("ffa", "drd")), _design_voc(0.009)
    ),
    "F5": Claim("FFA costs less than direct matching", [_compare_macs]),
    "F6": Claim(
        "Weighting the shots beats their mean", _build_comparisons(("ffa", "ffa_mean_shots")), _design_voc()
    ),
    "F7": Claim(
        "Copying base queries beats random novel queries",
        _build_comparisons(("ffa", "ffa_no_transfer")),
        _design_voc(),
    ),
    "F8": Claim("A class's feature queries attend to different parts", [_compare_query_overlap]),
    "X1": Claim(
        "Few shots widen the gap between small and large objects",
        [_compare_size_gaps],
        Design("scenes-gap", _SCENES_NOISE, _SMALL_OBJECT_EFFECT),
    ),
    "X2": Claim(
        "Small objects make poor supports",
        _build_comparisons(("xqsa_large_shots", "xqsa_small_shots")),
        _design_scenes(_SMALL_OBJECT_EFFECT),
    ),
    "X3": Claim(
        "XQSA beats FRW and DANA on small novel objects",
        _build_comparisons(("xqsa", "frw"), ("xqsa", "dana"), size_index=SMALLEST_SIZE),
        _design_scenes(_SMALL_OBJECT_EFFECT),
    ),
    "X4": Claim(
        "XQSA is less accurate than FRW and DANA on large novel objects",
        _build_comparisons(("frw", "xqsa"), ("dana", "xqsa"), size_index=LARGEST_SIZE),
        _design_scenes(0.027),
    ),
    "X5": Claim(
        "Cross-scale alignment, fusion and self-attention each raise novel AP",
        _build_comparisons(
            ("xqsa_alignment", "frw"), ("xqsa_fusion", "xqsa_alignment"), ("xqsa", "xqsa_fusion")
        ),
        _design_scenes(0.015),
    ),
}
