"""Tables of paired differences between methods, and of the spread between one method's seeds."""

from itertools import combinations, product
from math import isnan
from statistics import fmean

import pandas as pd

from fsodbench.analysis.stats.scopes import intersect_scopes
from fsodbench.reports.formatting import (
    METRIC_NAMES,
    NOT_RUN,
    OBJECT_COUNT_NOTE,
    Record,
    format_difference,
    format_heading,
    format_number,
    format_points,
)
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.claims import CLAIMS
from fsodbench.reports.tables.method_rows import TableColumn, build_method_table
from fsodbench.reports.tables.reasons import format_claim_verdict
from fsodbench.reports.tables.table import Row, Table, get_row_filters

_PAIRED_NOTE = (
    "Method minus baseline on the same shots and their common seeds, in points, with its 95% interval. "
    "The verdict is corrected for all the comparisons of that pair (Holm), so an interval can exclude "
    "zero and still be unresolved."
)


def _format_gain(study: StudyResults, row: Record) -> str:
    """Format a paired difference, with a star if its size bin has too few objects."""
    setting = row["split"], row["shots"]
    score = study.get_score(row["method"], setting, row["group"], row["size"], row["metric"])
    return format_difference(row) + "*" * bool(score and score["too_few"] and score["objects"])


def _build_paired_notes(study: StudyResults, paired: pd.DataFrame) -> list[str]:
    notes = [study.format_footer(), _PAIRED_NOTE]
    if len(scopes := paired["scope"].dropna().unique()):
        qualifier = ", and some more widely" * (len(scopes) > 1)
        notes.append(f"Verdicts hold {intersect_scopes(scopes)}{qualifier}.")
    if study.summary["too_few"].any():
        notes.append(OBJECT_COUNT_NOTE)
    return notes


def _select_unique_pairs(study: StudyResults, split: str, metric: str) -> pd.DataFrame:
    """Return one of the two stored directions of each pair: the later method minus the earlier one."""
    paired = select_rows(study.paired_differences, split=split, metric=metric)
    indices = {method: index for index, method in enumerate(study.styles)}
    paired = paired.loc[paired["method"].map(indices) > paired["baseline"].map(indices)]
    return paired.sort_values(["baseline", "method"], key=lambda names: names.map(indices), kind="stable")


def build_gain_table(study: StudyResults, split: str, metric: str) -> Table:
    paired = _select_unique_pairs(study, split, metric)
    cells: dict[tuple[str, ...], dict[str, str]] = {}
    for row in to_records(paired):
        seed_count = format_number(row["seeds"], ".0f")
        key = str(row["shots"]), row["group"], row["method"], row["baseline"], seed_count
        verdict = "" if isnan(row["difference"]) else f" {row['verdict']}"
        cells.setdefault(key, {})[row["size"]] = _format_gain(study, row) + verdict
    rows = [
        Row(
            [
                study.styles[method].name,
                study.styles[baseline].name,
                *(by_size.get(size, "") for size in study.sizes),
                seed_count,
            ],
            {"shots": shots, "group": group},
        )
        for (shots, group, method, baseline, seed_count), by_size in cells.items()
    ]
    return Table(
        study.get_file_name(f"paired_{metric}", split),
        "files",
        study.format_title(f"Paired differences in {METRIC_NAMES[metric]}", split),
        ["Method", "Baseline", *map(format_heading, study.sizes), "Seeds"],
        rows,
        paired,
        _build_paired_notes(study, paired),
        text_column_count=2,
    )


def build_gain_charts(study: StudyResults) -> list[Table]:
    """Return the paired differences for each size bin, with intervals for the page's error bars."""
    charts = (_build_gain_chart(study, *key) for key in product(study.splits, study.metrics))
    return [chart for chart in charts if chart.rows]


def _build_gain_chart(study: StudyResults, split: str, metric: str) -> Table:
    """Each view is one method minus all the others, so a positive value always favours that method."""
    paired = select_rows(study.paired_differences, split=split, metric=metric).dropna(subset="difference")
    paired = paired.sort_values("difference", kind="stable")
    claims = _index_claims(study) if metric == "ap50" else {}
    rows = []
    for row in to_records(paired):
        code, claim_text = claims.get(_get_comparison_key(row), ("", ""))
        cells = [
            study.styles[row["baseline"]].name,
            _format_gain(study, row),
            row["verdict"],
            f"{format_number(row['seeds_won'], '.0f')} of {format_number(row['seeds'], '.0f')}",
            "<0.001" if row["p_holm"] < 0.001 else format_number(row["p_holm"], ".3f"),
            format_number(row["seeds_needed"], ".0f"),
            *[claim_text] * bool(claims),
        ]
        rows.append(
            Row(
                cells,
                {"method": row["method"]} | get_row_filters(row),
                study.styles[row["baseline"]].colour,
                (row["low"], row["difference"], row["high"]),
                links={len(cells) - 1: f"#claim-{code}"} if code else {},
            )
        )
    header = ["Baseline", "Difference", "Verdict", "Seeds won", "p (Holm)", "Seeds needed"]
    return Table(
        "gains",
        "gains",
        study.format_title(f"Paired differences in {METRIC_NAMES[metric]}", split),
        [*header, *["Claim"] * bool(claims)],
        rows,
        paired,
        _build_paired_notes(study, paired),
        {"split": split, "metric": metric},
    )


def _get_comparison_key(row: Record) -> tuple[object, ...]:
    """The key is the same for both directions of a pair."""
    return frozenset((row["method"], row["baseline"])), *(
        row[key] for key in ("split", "shots", "group", "size")
    )


def _index_claims(study: StudyResults) -> dict[tuple[object, ...], tuple[str, str]]:
    """Return, for each comparison that is evidence for a claim, the claim's code and that verdict."""
    return {
        _get_comparison_key(row): (code, f"{code}: {format_claim_verdict(row)}")
        for code, claim in CLAIMS.items()
        for compare in claim.comparisons
        for row in compare(study, claim.margin)
        if "baseline" in row and not study.warnings
    }


def build_seed_spread_table(study: StudyResults, split: str) -> Table:
    scores = select_rows(study.get_table("scores"), split=split, group="novel", size="all", metric="ap50")
    data = []
    for shots, method in product(study.shots, study.methods):
        runs = to_records(select_rows(scores, shots=shots, method=method).dropna(subset="value"))
        if len(runs) < 2:
            continue
        differences: dict[bool, list[float]] = {True: [], False: []}  # By whether `base_seed` is equal.
        for first, second in combinations(runs, 2):
            differences[first["base_seed"] == second["base_seed"]].append(
                abs(first["value"] - second["value"])
            )
        means = [fmean(values) if values else float("nan") for values in differences.values()]
        data.append((method, shots, *means, len(runs)))
    variation = "Other seed" if study.info.has_fixed_shots else "Other shots"
    columns = [
        TableColumn(name, heading, lambda mean: format_points(mean) or NOT_RUN)
        for name, heading in (("same_base", variation), ("other_base", f"{variation} and base training"))
    ]
    frame = pd.DataFrame(data, columns=["method", "shots", "same_base", "other_base", "seeds"])
    title = "The spread between each method's seeds"
    note = "Mean absolute difference in novel AP50 between two runs of one method."
    return build_method_table(study, split, "noise", "gains", title, frame, columns, note)
