"""The table of each method's parameters, MACs, latency and memory."""

from typing import NamedTuple

import pandas as pd

from fsodbench.reports.formatting import Record, format_hardware, format_number, format_shots
from fsodbench.reports.frames import to_records
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.outdated import format_outdated_name
from fsodbench.reports.tables.table import Row, Table


class _CostColumn(NamedTuple):
    name: str
    heading: str
    divisor: float
    format_spec: str


_COST_COLUMNS = (
    _CostColumn("params_total", "Parameters (M)", 1e6, ".2f"),
    _CostColumn("params_trainable", "Trainable (M)", 1e6, ".2f"),
    _CostColumn("gmacs", "GMACs", 1, ".2f"),
    _CostColumn("latency_ms", "Latency (ms)", 1, ".1f"),
    _CostColumn("latency_p95_ms", "95th pct. (ms)", 1, ".1f"),
    _CostColumn("fps", "Images/s", 1, ".2f"),
    _CostColumn("support_ms", "Supports (ms)", 1, ".0f"),
    _CostColumn("peak_memory_mb", "Memory (MB)", 1, ".0f"),
    _CostColumn("proposals", "Proposals", 1, ".0f"),
)
_CONDITION_HEADINGS = ("Recipe", "Split", "Shots", "Classes", "Image", "Hardware")
_CONTENTION_NOTE = "Timings are omitted for a model that was not timed alone on its machine."


def build_cost_table(study: StudyResults) -> Table:
    costs = study.get_table("cost")
    if len(outdated := study.get_outdated_rows("cost")):
        costs = pd.concat([frame for frame in (costs.assign(outdated=False), outdated) if len(frame)])
    columns = [column for column in _COST_COLUMNS if costs[column.name].notna().any()]
    conditions = [_format_conditions(study, row) for row in to_records(costs)]
    # A condition that varies is a column, and one that is constant goes into the note.
    varying = [name for name in _CONDITION_HEADINGS if len({texts[name] for texts in conditions}) > 1]
    constant = [
        text for texts in conditions[:1] for name, text in texts.items() if text and name not in varying
    ]
    rows = [
        Row(
            [
                format_outdated_name(study, row) if row.get("outdated") else study.styles[row["method"]].name,
                *(texts[name] for name in varying),
                *(format_number(row[column.name] / column.divisor, column.format_spec) for column in columns),
            ],
            colour=study.styles[row["method"]].colour,
        )
        for row, texts in zip(to_records(costs), conditions, strict=True)
    ]
    header = ["Method", *varying, *(column.heading for column in columns)]
    condition_note = "; ".join(["For one image, with the supports encoded beforehand", *constant])
    notes = [study.format_footer(methods=set(costs["method"])), f"{condition_note}. FLOPs are twice MACs."]
    if costs["latency_ms"].isna().any():
        notes.append(_CONTENTION_NOTE)
    return Table(
        "cost", "cost", "Size and speed", header, rows, costs, notes, text_column_count=1 + len(varying)
    )


def _format_conditions(study: StudyResults, cost: Record) -> dict[str, str]:
    """Return the measurement conditions of a row of `cost.csv` by heading, with "" for a missing value."""
    texts = (
        f"{cost['recipe']} recipe" if pd.notna(cost.get("recipe")) else "",
        f"split {cost['split']}" if pd.notna(cost["split"]) and len(study.splits) > 1 else "",
        format_shots(cost["shots"]) if pd.notna(cost["shots"]) else "",
        f"{cost['classes']:.0f} class{'es' * (cost['classes'] != 1)}" if pd.notna(cost["classes"]) else "",
        f"{cost['height']:.0f} x {cost['width']:.0f} px" if pd.notna(cost["height"]) else "",
        format_hardware(cost),
    )
    return dict(zip(_CONDITION_HEADINGS, texts, strict=True))
