"""Link each claim to its evidence and its study, and the evidence back to the claim."""

from dataclasses import replace
from urllib.parse import quote, urlencode

from fsodbench.reports.frames import to_records
from fsodbench.reports.tables.table import Row, Table

_MENU_COLUMNS = ("split", "shots", "size", "method")


def add_claim_links(table: Table, *, is_overview: bool) -> Table:
    """Return `table` with links, if it is one of the verdict tables. Their `data` has a record per row."""
    if table.section != "claims" or "study" not in table.data:
        return table
    columns = {heading: index for index, heading in enumerate(table.header)}
    anchors = set[str]()
    rows: list[Row] = []
    for row, record in zip(table.rows, to_records(table.data), strict=True):
        study = record["study"]
        page = f"{quote(study)}/index.html" if is_overview else ""
        suffix = f"{record.get('claim')}" + f"-{study}" * is_overview
        links = {}
        anchor = ""
        if table.name == "claims":
            anchor = f"claim-{suffix}"
            if study:
                links = {"Claim": f"#evidence-{quote(suffix)}", "Verdict": f"#evidence-{quote(suffix)}"}
            if study and is_overview:
                links["Tested at"] = f"{page}#claim-{record['claim']}"
        else:
            if "claim" in record:
                anchor = f"evidence-{suffix}"
                links["Claim"] = f"#claim-{quote(suffix)}"
            if is_overview:
                links["Study"] = page
            if isinstance(record.get("baseline"), str):
                query = urlencode({key: _format_menu_value(record[key]) for key in _MENU_COLUMNS})
                links["Comparison"] = f"{page}?{query}&group=novel&metric=ap50#gains"
        by_index = {columns[heading]: url for heading, url in links.items() if heading in columns}
        rows.append(replace(row, links=by_index, anchor="" if anchor in anchors else anchor))
        anchors.add(anchor)
    return replace(table, rows=rows)


def _format_menu_value(value: object) -> str:
    """A column of shot counts with empty cells holds floats."""
    return f"{value:.0f}" if isinstance(value, float) else str(value)
