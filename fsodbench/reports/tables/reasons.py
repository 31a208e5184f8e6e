"""Explain why a claim's verdict on a comparison differs from that comparison's verdict in `paired.csv`."""

from fsodbench.reports.formatting import Record
from fsodbench.reports.tables.claims import MIN_BASE_SEEDS, UNRESOLVED


def explain_verdict(row: Record) -> str:
    """Return the reason for a row of evidence, or "" if it is resolved exactly if its paired verdict is."""
    paired_verdict = row.get("paired_verdict")
    if paired_verdict is None or (paired_verdict == UNRESOLVED) == (row["verdict"] == UNRESOLVED):
        return ""
    if paired_verdict == UNRESOLVED:
        return "the paired verdict is unresolved: it has no margin, and corrects for every group and size"
    requirement = (
        "enough objects"
        if row["too_few"]
        else f"{MIN_BASE_SEEDS} base trainings, not {row['base_seeds']:.0f}"
    )
    return f"{row['method_name']} is {paired_verdict}, but a claim needs {requirement}"


def format_claim_verdict(row: Record) -> str:
    """Return, for example, "unresolved (FRW is worse, but a claim needs 3 base trainings, not 1)"."""
    reason = explain_verdict(row)
    return f"{row['verdict']} ({reason})" if reason else str(row["verdict"])
