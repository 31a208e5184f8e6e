"""Add to a table the caveats of the methods that it names, and the definitions of its terms."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fsodbench.reports.glossary import TERMS, define_variant, describe_caveats, get_caveat
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.claims import CLAIMS
from fsodbench.reports.tables.table import Table


def annotate_table(table: Table, studies: Sequence[StudyResults]) -> Table:
    """Return `table` with a tag on each row of a method that has a caveat, and with notes and definitions."""
    cells = {cell for row in table.rows for cell in row.cells}
    text = "\n".join([*table.header, *cells, *table.notes])

    def is_mentioned(term: str) -> bool:
        return term in text and bool(re.search(rf"(?<![\w-]){re.escape(term)}(?![\w\[])", text))

    tags = {}
    caveat_notes = []
    definitions = {term: definition for term, definition in TERMS.items() if is_mentioned(term)}
    data_labels = set(table.data.get("method", ()))  # A sweep's rows do not have its variants' names.
    covered_keys = set[tuple[str, bool]]()
    for study in studies:
        # A paper's table has the paper's names for the study's methods.
        labels = [
            label
            for label, style in study.styles.items()
            if table.section == "paper" or label in data_labels or is_mentioned(style.name)
        ]
        keys = {label: (label, label in study.imported_methods) for label in labels}
        caveat_notes += describe_caveats(
            study, (label for label in labels if keys[label] not in covered_keys)
        )
        covered_keys.update(keys.values())
        for label in labels:
            name = study.styles[label].name
            if caveat := get_caveat(study, label):
                tags[name] = caveat.tag
            if is_mentioned(name) and (definition := define_variant(study, label)):
                definitions.setdefault(name, definition)
    if "claim" in table.data:
        codes = table.data["claim"].dropna().unique()
        definitions |= {code: CLAIMS[code].text for code in codes if CLAIMS[code].text not in cells}
    return replace(
        table,
        rows=[replace(row, tag=tags[row.cells[0]]) if row.cells[0] in tags else row for row in table.rows],
        notes=[*table.notes, *caveat_notes],
        definitions=definitions,
    )
