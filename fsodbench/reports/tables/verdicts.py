"""Tables of the verdict on each claim, its evidence, the noise floor, and ScaleMix's comparisons."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product

import pandas as pd

from fsodbench.analysis.stats.hypotheses import describe_equivalence
from fsodbench.reports.formatting import DAGGER, NOT_RUN, Record, format_number, format_points
from fsodbench.reports.frames import select_rows
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.claims import (
    ALL_SIZES,
    CLAIMS,
    CONTRADICTED,
    LARGEST_SIZE,
    MIN_BASE_SEEDS,
    SMALLEST_SIZE,
    SUPPORTED,
    UNRESOLVED,
    Claim,
    select_differences,
)
from fsodbench.reports.tables.reasons import explain_verdict, format_claim_verdict
from fsodbench.reports.tables.table import Row, Table

_SCALEMIX_BASELINES = ("frw", "dana", "xqsa")
_DATA_COLUMNS = (
    "study",
    "comparison",
    "method",
    "baseline",
    "split",
    "shots",
    "size",
    "difference",
    "low",
    "high",
    "base_seeds",
    "verdict",
)
_HEADINGS = {
    "text": "Statement",
    "tested_at": "Tested at",
    "noise_text": "Noise",
    "gmacs_text": "GMACs",
    "verdict_text": "Verdict",
}
_DIFFERENCE_NOTE = (
    "Differences are points of novel AP50 with 95% intervals, on the methods' common seeds. An interval "
    "also covers the sampling of test images, unless its basis says that they are fixed."
)
_PAIR_FAMILY_NOTE = (
    "A verdict is corrected for all the comparisons of its pair (Holm), so an interval can exclude zero and "
    "still be unresolved."
)
_CLAIM_FAMILY_NOTE = (
    "A verdict is corrected for all the rows of its comparison in that study (Holm). No effect larger than "
    "the claim's margin is the result of two one-sided tests at the 5% level, so the 90% interval is within "
    "that margin."
)
_RULE_NOTE = (
    f"A claim about training needs {MIN_BASE_SEEDS} base trainings. A comparison is supported or "
    "contradicted when some setting resolves it that way and none the other way. A claim is supported when "
    "all its comparisons are, and contradicted when one is. Otherwise it has no effect larger than its "
    "margin if a comparison has none in every setting. A verdict holds only at the scale beside it. "
    "It is exploratory if the claim's margin and sample size were planned for another study. "
    "Demonstrations, development runs and imported detections do not count, nor does a study that only "
    "repeats another's runs."
)
_NOISE_NOTE = (
    "Noise is the mean absolute difference, on one seed, between a method and its repeat: the same shots, "
    "with other randomness in both trainings."
)
_SCALEMIX_NOTE = (
    "The papers make no claim about these. With one base training, a verdict holds only for those base "
    "models. GMACs are for one image, at the highest shot count."
)


def build_verdict_tables(studies: Sequence[StudyResults]) -> list[Table]:
    """Return the table of verdicts, then each supporting table that has rows.

    Protocols differ between studies, so each study gets a separate verdict.
    """
    studies = [study for study in studies if not study.warnings]
    noise_rows = [row for study in studies for row in _add_study_name(study, _compute_noise_floor(study))]
    scalemix_rows = [row for study in studies for row in _add_study_name(study, _compare_scalemix(study))]
    verdict_rows = []
    evidence_rows = []
    for code, claim in CLAIMS.items():
        verdicts = []
        for study, comparisons in _collect_evidence(claim, sorted(studies, key=claim.is_exploratory)):
            verdicts.append(_decide_verdict(claim, study, comparisons))
            evidence_rows += [
                row
                | {"claim": code, "reason": explain_verdict(row), "verdict_text": format_claim_verdict(row)}
                | _compute_matching_noise(row, noise_rows)
                for row in chain(*comparisons)
            ]
        verdicts = verdicts or [{"study": "", "verdict": NOT_RUN, "scale": "", "tested_at": ""}]
        verdict_rows += [{"claim": code, "text": claim.text} | verdict for verdict in verdicts]

    def build_table(
        name: str,
        title: str,
        rows: list[Record],
        printed_columns: Sequence[str],
        data_columns: Sequence[str],
        notes: Sequence[str],
        result_heading: str = "Result",
    ) -> Table:
        headings = _HEADINGS | {"result": result_heading}
        header = [headings.get(column, column.capitalize()) for column in printed_columns]
        daggered_rows = [row for row in rows if DAGGER in row.get("comparison", "")]
        pretraining_notes = dict.fromkeys(
            note
            for study in studies
            for note in study.format_pretraining_notes(
                {
                    row.get(key, "")
                    for row in daggered_rows
                    if row["study"] == study.name
                    for key in ("method", "baseline")
                }
            )
        )
        return Table(
            name,
            "claims",
            title,
            header,
            [Row([row[column] for column in printed_columns]) for row in rows],
            pd.DataFrame(rows).reindex(columns=list(data_columns)),
            (*notes, *pretraining_notes),
            text_column_count=len(header),
            wraps_text=True,
        )

    has_noise = bool(noise_rows)
    tables = [
        build_table(
            "claims",
            "Claims of FPD (F) and XQSA (X)",
            verdict_rows,
            ("claim", "text", "verdict", "tested_at"),
            ("claim", "text", "study", "verdict", "scale", "exploratory"),
            [_RULE_NOTE],
        ),
        build_table(
            "claims_evidence",
            "The evidence for each verdict",
            evidence_rows,
            ("claim", "study", "comparison", "basis", "result", *["noise_text"] * has_noise, "verdict_text"),
            ("claim", *_DATA_COLUMNS, "noise", "reason"),
            [_DIFFERENCE_NOTE, _CLAIM_FAMILY_NOTE, *[_NOISE_NOTE] * has_noise],
        ),
        build_table(
            "noise_floor",
            "The noise floor: one method against itself",
            noise_rows,
            ("study", "comparison", "basis", "result", "noise_text", "verdict"),
            (*_DATA_COLUMNS, "noise"),
            [_DIFFERENCE_NOTE, _PAIR_FAMILY_NOTE, _NOISE_NOTE],
            result_heading="Difference",
        ),
        build_table(
            "own_comparisons",
            "ScaleMix against its baselines, on small and on large objects",
            scalemix_rows,
            ("study", "comparison", "basis", "result", "verdict", "gmacs_text"),
            (*_DATA_COLUMNS, "gmacs", "baseline_gmacs"),
            [_DIFFERENCE_NOTE, _PAIR_FAMILY_NOTE, _SCALEMIX_NOTE],
            result_heading="Difference",
        ),
    ]
    return [table for table in tables if table.rows]


def _add_study_name(study: StudyResults, rows: Iterator[Record]) -> list[Record]:
    return [row | {"study": study.name} for row in rows]


def _collect_evidence(
    claim: Claim, studies: Sequence[StudyResults]
) -> Iterator[tuple[StudyResults, list[list[Record]]]]:
    """Yield each study that tests `claim`, with its rows for each comparison.

    Studies with equal settings share runs. A study whose runs are a subset of another's is not independent
    evidence, and is skipped.
    """
    evidence = {
        study: [_add_study_name(study, compare(study, claim.margin)) for compare in claim.comparisons]
        for study in studies
    }
    key_sets = [_get_run_keys(study, chain(*comparisons)) for study, comparisons in evidence.items()]
    for index, (study, comparisons) in enumerate(evidence.items()):
        keys = key_sets[index]
        is_redundant = keys in key_sets[:index] or any(keys < other_keys for other_keys in key_sets)
        if any(comparisons) and not (keys and is_redundant):
            yield study, comparisons


def _get_run_keys(study: StudyResults, rows: Iterable[Record]) -> set[str]:
    """Return the store keys of the runs that `rows` compare."""
    keys = study.get_table("keys")
    return {
        key
        for row in rows
        if "baseline" in row
        for method in (row["method"], row["baseline"])
        for key in select_rows(keys, method=method, split=row["split"], shots=row["shots"])["key"]
    }


def _combine_verdicts(claim: Claim, comparisons: Sequence[Sequence[Record]]) -> str:
    verdict_sets = [{row["verdict"] for row in rows} for rows in comparisons]
    directions = [verdicts & {SUPPORTED, CONTRADICTED} for verdicts in verdict_sets]
    if {CONTRADICTED} in directions:
        return CONTRADICTED
    if all(verdicts == {SUPPORTED} for verdicts in directions):
        return SUPPORTED
    if claim.margin and (count := verdict_sets.count({text := describe_equivalence(claim.margin)})):
        return text + f" in {count} of {len(comparisons)} comparisons" * (count < len(comparisons))
    return UNRESOLVED


def _decide_verdict(claim: Claim, study: StudyResults, comparisons: Sequence[Sequence[Record]]) -> Record:
    tested_at = f"{study.name}: {study.scale_description}" + "; exploratory" * claim.is_exploratory(study)
    base_seeds = min((row["base_seeds"] for row in chain(*comparisons) if "base_seeds" in row), default=0)
    if base_seeds < (planned := claim.compute_planned_base_seeds() or 0):
        tested_at += f"; {base_seeds:.0f} of the {planned} planned base trainings"
    if missing_count := sum(not rows for rows in comparisons):
        tested_at += f"; {missing_count} of its {len(comparisons)} comparisons not run"
    return {
        "study": study.name,
        "verdict": _combine_verdicts(claim, comparisons),
        "scale": study.scale_description,
        "exploratory": claim.is_exploratory(study),
        "tested_at": tested_at,
    }


def _compute_noise_floor(study: StudyResults) -> Iterator[Record]:
    size_indices = (ALL_SIZES, SMALLEST_SIZE, LARGEST_SIZE)
    for (repeat, original), size_index in product(study.info.repeats.items(), size_indices):
        for row in select_differences(study, repeat, original, size_index):
            cell = {key: row[key] for key in ("split", "shots", "group", "size", "metric")}
            scores = select_rows(study.get_table("scores"), **cell)
            by_seed = scores.pivot(index="seed", columns="method", values="value")
            noise = (by_seed[repeat] - by_seed[original]).abs().mean()
            yield row | {"noise": noise, "noise_text": format_points(noise)}


def _compute_matching_noise(row: Record, noise_rows: Sequence[Record]) -> Record:
    """Return the mean noise over the repeats with the same study, setting and size bin as `row`."""
    keys = ("study", "split", "shots", "size")
    values = [other["noise"] for other in noise_rows if all(other[key] == row.get(key) for key in keys)]
    noise = pd.Series(values, dtype=float).mean()
    return {"noise": noise, "noise_text": format_points(noise)}


def _compare_scalemix(study: StudyResults) -> Iterator[Record]:
    for size_index, baseline in product((SMALLEST_SIZE, LARGEST_SIZE), _SCALEMIX_BASELINES):
        for row in select_differences(study, "scalemix", baseline, size_index):
            by_method = study.get_costs((row["split"], row["shots"])).set_index("method")["gmacs"]
            gmacs = by_method.reindex(["scalemix", baseline]).tolist()
            text = " against ".join(format_number(value, ".2f") or "not measured" for value in gmacs)
            yield row | {
                "gmacs": gmacs[0],
                "baseline_gmacs": gmacs[1],
                "gmacs_text": text if len(by_method) else "",
            }
