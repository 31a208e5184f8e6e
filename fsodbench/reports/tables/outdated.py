"""Format outdated results. They appear as separate, marked rows, and in no other mean or figure."""

from collections.abc import Iterator

from fsodbench.reports.formatting import Record, format_count, format_list, format_score
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.table import Row


def format_outdated_name(study: StudyResults, row: Record) -> str:
    """Return, for example, "FFA (outdated, archive/0001)"."""
    return f"{study.styles[row['method']].name} (outdated, {row['archive']})"


def build_outdated_rows(
    study: StudyResults, filters: dict[str, str], **column_values: object
) -> Iterator[Row]:
    """Yield the accuracy table's rows for the outdated means that match `column_values`."""
    by_configuration: dict[str, dict[str, Record]] = {}
    for row in to_records(select_rows(study.outdated_summary, **column_values)):
        by_configuration.setdefault(format_outdated_name(study, row), {})[row["size"]] = row
    for name, by_size in by_configuration.items():
        seed_count = max(row["seeds"] for row in by_size.values())
        scores = [format_score(by_size.get(size)) for size in study.sizes]
        yield Row([name, *scores, str(seed_count)], filters)


def describe_outdated_runs(study: StudyResults) -> list[str]:
    """Return a warning for each archive entry that outdated runs refer to."""
    return [
        f"Outdated: {format_count(len(runs), 'run')} of "
        f"{format_list(study.styles[method].name for method in runs['method'].unique())} ({entry}). "
        "Settings, data or code have changed since, so they are not averaged or paired with current runs."
        for entry, runs in study.outdated_runs.groupby("archive")
    ]
