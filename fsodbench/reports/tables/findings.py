"""The summary sentences of a report. A gain is stated only if `paired.csv` resolves it."""

from collections.abc import Iterator
from itertools import product

import pandas as pd

from fsodbench.analysis.stats.scopes import intersect_scopes
from fsodbench.reports.formatting import (
    Record,
    format_count,
    format_difference,
    format_error_type,
    format_hardware,
    format_list,
    format_number,
    format_points,
    format_size_bin,
    has_interval,
)
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.glossary import describe_caveats
from fsodbench.reports.study import Setting, StudyResults
from fsodbench.reports.tables.scores import compute_mean_errors


def build_findings(study: StudyResults) -> dict[str, list[str]]:
    """Return sentences about the novel classes, by the heading of each headline setting."""
    findings = {}
    for setting in study.headline_settings:
        sizes = study.sizes[:2]  # All objects, then the smallest bin.
        sentences = [
            *(sentence for size in sizes for sentence in describe_best_method(study, setting, size)),
            *_describe_size_gap(study, setting),
            *_describe_cost_range(study, setting),
            *_describe_largest_errors(study, setting),
        ]
        if sentences:
            findings[f"With {study.format_setting(setting)}"] = [*sentences, *_list_caveats(study, setting)]
    return findings


def describe_missing_runs(study: StudyResults) -> list[str]:
    """Return one sentence for each group of methods that lack the same seeds at a setting."""
    groups: dict[tuple[Setting, tuple[int, ...]], list[str]] = {}
    for setting, method in product(study.settings, study.methods):
        if missing_seeds := study.missing_seeds.get((method, setting)):
            listed_seeds = tuple(missing_seeds) if (method, setting) in study.scored_seeds else ()
            groups.setdefault((setting, listed_seeds), []).append(study.styles[method].name)
    return [
        f"Not run with {study.format_setting(setting)}: "
        + (f"seed{'s' * (len(seeds) > 1)} {format_list(seeds)}" if seeds else "any seed")
        + f" of {format_list(names)}."
        for (setting, seeds), names in groups.items()
    ]


def _list_caveats(study: StudyResults, setting: Setting) -> Iterator[str]:
    if missing_count := sum((method, setting) not in study.scored_seeds for method in study.methods):
        yield f"Not run: {missing_count} of the {len(study.methods)} methods."
    if study.has_unequal_seeds(setting):
        yield "These means are over different seeds. Only the paired differences use the same shots."
    if any((method, setting) in study.scored_seeds for method in study.info.pretraining):
        yield from study.format_pretraining_notes()
    yield from describe_caveats(
        study, (method for method in study.methods if (method, setting) in study.scored_seeds)
    )


def _format_truncated_names(names: list[str]) -> str:
    return format_list(names if len(names) <= 5 else [*names[:3], f"{len(names) - 3} others"])


def _select_novel_scores(study: StudyResults, setting: Setting, size: str) -> pd.DataFrame:
    """Repeats are excluded: they would give their method two chances of the highest mean."""
    split, shots = setting
    rows = select_rows(study.summary, split=split, shots=shots, group="novel", size=size, metric="ap50")
    return rows.loc[~rows["method"].isin(study.info.repeats)]


def describe_best_method(study: StudyResults, setting: Setting, size: str) -> Iterator[str]:
    """Yield a sentence on the highest mean novel AP50 and its paired verdicts, if `size` has scores."""
    summary = _select_novel_scores(study, setting, size).dropna(subset="mean")
    if summary.empty:
        return
    best, *baselines = to_records(summary.sort_values("mean", ascending=False, kind="stable"))
    size_clause = "" if size == "all" else f" on {format_size_bin(size)}"
    if best["too_few"]:
        yield f"Too few novel objects to compare methods{size_clause}: {best['objects']:.0f}."
        return
    tied = [row for row in baselines if row["mean"] == best["mean"]]
    names = format_list(study.styles[row["method"]].name for row in (best, *tied))
    predicate = "share the highest" if tied else "has the highest" if baselines else "has a"
    detail = format_count(best["seeds"], "seed")
    if has_interval(best):
        detail = f"95% interval {format_points(best['low'])} to {format_points(best['high'])}, {detail}"
    elif best["seeds"] > 1:
        detail += ", all with this score"
    value = format_points(best["mean"]) + ("" if tied else f" ({detail})")
    sentence = f"{names} {predicate} mean novel AP50{size_clause}{':' if baselines else ' of'} {value}."
    yield sentence if tied else " ".join([sentence, *_describe_paired_verdicts(study, best, baselines)])


def _describe_paired_verdicts(study: StudyResults, best: Record, baselines: list[Record]) -> Iterator[str]:
    """Yield a sentence for each verdict of `best` against `baselines`, which are sorted by mean."""
    cell = {key: best[key] for key in ("method", "split", "shots", "group", "size", "metric")}
    paired = select_rows(study.paired_differences, **cell)
    by_verdict: dict[str, list[str]] = {"better": [], "worse": [], "unresolved": [], "unpaired": []}
    for baseline in baselines:
        name = study.styles[baseline["method"]].name
        rows = to_records(select_rows(paired, baseline=baseline["method"]))
        if rows and rows[0]["verdict"] in ("better", "worse"):
            names = by_verdict[rows[0]["verdict"]]
            # Only the baseline with the highest mean is followed by its interval.
            names.append(name if names else f"{name} ({format_difference(rows[0])})")
        else:
            by_verdict["unresolved" if rows else "unpaired"].append(name)
    scopes = paired.loc[paired["verdict"].isin(["better", "worse"]), "scope"].dropna().unique()
    scope_clause = f", {intersect_scopes(scopes)}" if len(scopes) else ""
    templates = {
        "better": f"On the same shots it beats {{}}{scope_clause}.",
        "worse": f"Yet on their common seeds, it loses to {{}}{scope_clause}.",
        "unresolved": "Its lead over {} is unresolved.",
        "unpaired": "It has no paired comparison with {}, so no gain is claimed.",
    }
    for verdict, names in by_verdict.items():
        if names:
            yield templates[verdict].replace("{}", _format_truncated_names(names), 1)


def _describe_size_gap(study: StudyResults, setting: Setting) -> Iterator[str]:
    if len(study.sizes) < 3:
        return
    small, *_, large = study.sizes[1:]
    pairs = _select_novel_scores(study, setting, small).merge(
        _select_novel_scores(study, setting, large), on="method", suffixes=("_small", "_large")
    )
    if len(pairs) and not pairs[["too_few_small", "too_few_large"]].to_numpy().any():
        small_range, large_range = (
            " to ".join(dict.fromkeys(map(format_points, (pairs[column].min(), pairs[column].max()))))
            for column in ("mean_small", "mean_large")
        )
        yield (
            f"Mean novel AP50 is {small_range} on {format_size_bin(small)} "
            f"and {large_range} on {format_size_bin(large)}."
        )


def _describe_cost_range(study: StudyResults, setting: Setting) -> Iterator[str]:
    costs = to_records(study.get_costs(setting).dropna(subset="gmacs").sort_values("gmacs", kind="stable"))
    if len(costs) < 2:
        return
    extremes = costs[0], costs[-1]
    names = [study.styles[row["method"]].name for row in extremes]
    gmacs = [format_number(row["gmacs"], ".2f") for row in extremes]
    sentence = f"An image costs from {gmacs[0]} GMACs ({names[0]}) to {gmacs[1]} ({names[1]})."
    hardware = format_hardware(extremes[0])
    if hardware == format_hardware(extremes[1]) and all(pd.notna(row["fps"]) for row in extremes):
        throughputs = format_list(format_number(row["fps"], ".2f") for row in extremes)
        sentence += f" Those two run at {throughputs} images a second on {hardware}."
    yield sentence


def _describe_largest_errors(study: StudyResults, setting: Setting) -> Iterator[str]:
    split, shots = setting
    errors = select_rows(compute_mean_errors(study, split), shots=shots, group="novel", size="all")
    errors = errors.loc[errors["ap50_lost"] > 0].sort_values("ap50_lost", ascending=False, kind="stable")
    methods_by_type = errors.drop_duplicates("method").groupby("error", sort=False)["method"].agg(list)
    clauses = []
    for error_type, methods in methods_by_type.items():
        names = [style.name for method, style in study.styles.items() if method in methods]
        clauses.append(f"{format_error_type(str(error_type)).lower()} for {_format_truncated_names(names)}")
    if clauses:
        yield f"The costliest error type is {'; '.join(clauses)}."
