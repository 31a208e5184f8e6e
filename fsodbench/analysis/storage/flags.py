"""The columns that qualify a stored row: whether it is outdated, and whether its timings are valid."""

import pandas as pd

OUTDATED_COLUMNS = ["outdated", "archive"]
TIMING_COLUMNS = ["latency_ms", "latency_p95_ms", "fps", "support_ms"]


def get_archive_names(table: pd.DataFrame) -> list[str]:
    """For each row, the archive entry that holds its copy if it is outdated, or "" if it is current."""
    return table["archive"].fillna("").astype(str).tolist() if "archive" in table else [""] * len(table)


def set_archive_names(table: pd.DataFrame, archive_names: list[str]) -> pd.DataFrame:
    """`table` with `OUTDATED_COLUMNS` as its last columns. `archive` is missing in a current row."""
    archive = pd.Series([name or None for name in archive_names], table.index, dtype="str")
    columns = [column for column in table.columns if column not in OUTDATED_COLUMNS]
    return table[columns].assign(outdated=archive.notna(), archive=archive)


def select_current(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that are not outdated, without `OUTDATED_COLUMNS`."""
    current_rows = table.loc[table["archive"].isna()] if "archive" in table else table
    return current_rows.drop(columns=OUTDATED_COLUMNS, errors="ignore")


def mask_contended_timings(cost: pd.DataFrame) -> pd.DataFrame:
    """`cost` without the timings that were not measured alone.

    Format version 1 has no `timed_alone`. There, a row with a `seed` is a study's, which timed it while
    other work ran, and a row without one is from `profile`.
    """
    flags = cost.reindex(columns=["timed_alone", "seed"])
    is_valid = flags["timed_alone"].eq(True) | (flags["timed_alone"].isna() & flags["seed"].isna())
    return cost.assign(**{name: cost[name].where(is_valid) for name in TIMING_COLUMNS if name in cost})
