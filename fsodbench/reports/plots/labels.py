"""The method names and the footer of a study's figures."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import pandas as pd

from fsodbench.reports.formatting import format_count
from fsodbench.reports.frames import to_records
from fsodbench.reports.glossary import format_plot_footer
from fsodbench.reports.study import Setting, StudyResults
from fsodbench.reports.style import PlotStyles
from fsodbench.reports.sweeps import remove_setting

MEANS_CAPTION = "Means over seeds with 95% intervals."


def select_styles(study: StudyResults, rows: pd.DataFrame, swept_setting: str | None = None) -> PlotStyles:
    """Return the styles of the methods in `rows`, in study order, with "(2/3)" if seeds are missing.

    With `swept_setting`, return those of the sweep's lines. Seed counts are in the order of `rows`.
    """
    seed_counts: dict[str, list[str]] = {}
    for row in to_records(rows[["method", "split", "shots"]].drop_duplicates()):
        seed_count = study.format_seed_count(row["method"], (row["split"], row["shots"]))
        key = remove_setting(row["method"], swept_setting)[0] if swept_setting else row["method"]
        seed_counts.setdefault(key, []).append(seed_count.replace(" of ", "/"))
    labels = set(rows["method"])
    styles = {method: style for method, style in study.styles.items() if method in labels}
    if swept_setting:
        styles = study.assign_sweep_styles(styles, swept_setting)
    for method, style in styles.items():
        if "/" in (text := ", ".join(seed_counts[method])):
            styles[method] = replace(style, name=f"{style.name} ({text})")
    return styles


def format_figure_footer(
    study: StudyResults,
    settings: Sequence[Setting],
    methods: Iterable[str],
    *details: str,
    selected_methods: Collection[str] | None = None,
) -> str:
    """Return the footer for `settings`, which belong to one split, with the missing runs and the caveats.

    `methods` are those drawn. Missing runs are counted among `selected_methods`, by default all.
    """
    if len(settings) == 1:
        parts = [study.format_setting(settings[0])]
    else:
        parts = [f"split {settings[0][0]}"] * (len(study.splits) > 1)
    parts += details
    incomplete_cells = [
        (method, setting)
        for method, setting in study.missing_seeds
        if setting in settings and (selected_methods is None or method in selected_methods)
    ]
    empty_count = sum(cell not in study.scored_seeds for cell in incomplete_cells)
    if len(incomplete_cells) > empty_count:
        parts.append("(n/m): n of m seeds run")
    if empty_count:
        parts.append(f"{format_count(empty_count, 'method' if len(settings) == 1 else 'cell')} not run")
    return format_plot_footer(study, methods, *parts)
