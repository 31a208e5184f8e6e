"""A formatted table, and its conversion to Markdown and LaTeX."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, groupby
from operator import itemgetter
from textwrap import wrap

import pandas as pd

from fsodbench.errors import UserError
from fsodbench.reports.formatting import Record

_LINES_PER_FLOAT = 40
_WRAP_WIDTH = 30  # Characters per line in a column that wraps.
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # After a line break, LaTeX would parse a bracket or an asterisk as an option.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "\N{DAGGER}": r"$^\dagger$",
        "\N{MINUS SIGN}": "$-$",
    }
)


@dataclass(frozen=True)
class Row:
    """Formatted cells. In files, the values of `filters` are leading columns; on the page, menu values."""

    cells: Sequence[str]
    filters: dict[str, str] = field(default_factory=dict)
    colour: str | None = None
    interval: tuple[float, float, float] | None = None  # Low, mean and high of the page's error bar.
    bold_columns: frozenset[int] = frozenset()
    # These three appear only on the page.
    tag: str = ""  # A caveat that follows the first cell.
    links: dict[int, str] = field(default_factory=dict)  # A URL by cell index.
    anchor: str = ""


@dataclass(frozen=True, eq=False)
class Table:
    """Formatted rows, and in `data` the same values as a tidy frame with AP as a fraction."""

    name: str
    section: str
    title: str
    header: Sequence[str]
    rows: Sequence[Row]
    data: pd.DataFrame
    notes: Sequence[str] = ()
    filters: dict[str, str] = field(default_factory=dict)
    column_groups: Sequence[str] = ()  # An upper heading for each column; adjacent equal ones are merged.
    text_column_count: int = 1  # These first columns are left-aligned, and the others right-aligned.
    wraps_text: bool = False
    definitions: dict[str, str] = field(default_factory=dict)  # By term.
    label: str = ""  # For LaTeX's `\ref`; by default `tab:` and the name.

    def merge_column_groups(self, offset: int = 0) -> list[tuple[str, int]]:
        """Return each upper heading with its width in columns, after `offset` columns without one."""
        return [(text, len(list(run))) for text, run in groupby([""] * offset + list(self.column_groups))]

    def group_rows(self) -> list[tuple[dict[str, str], list[Row]]]:
        """Group the rows by their `filters`. The page shows or hides each group as a unit."""
        groups: dict[tuple[tuple[str, str], ...], list[Row]] = {}
        for row in self.rows:
            groups.setdefault(tuple(row.filters.items()), []).append(row)
        return [(dict(filters), rows) for filters, rows in groups.items()]

    @property
    def has_intervals(self) -> bool:
        return any(row.interval for row in self.rows)

    def list_printed_notes(self) -> list[str]:
        """Return `notes`, followed by `definitions` as one note."""
        definitions = " ".join(f"{term}: {definition}." for term, definition in self.definitions.items())
        return [*self.notes, *filter(None, [definitions])]

    @property
    def filter_headings(self) -> list[str]:
        return [key.capitalize() for key in self.rows[0].filters]


def get_row_filters(record: Record) -> dict[str, str]:
    """Return the menu values under which the page shows `record`."""
    return {key: str(record[key]) for key in ("shots", "group", "size")}


def format_latex_label(*parts: str) -> str:
    """Return, for example, "tab:voc-laptop-ap50". Characters that LaTeX might interpret are replaced."""
    return "tab:" + re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(parts)).strip("-")


def check_latex_label(label: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_.:/-]+", label):
        raise UserError(f"`label` may contain only ASCII letters, digits and _ . : / -, got {label!r}.")


def _list_escaped_cells(row: Row, escape: Callable[[str], str], bold_template: str) -> list[str]:
    cells = [
        bold_template % escape(cell) if index in row.bold_columns else escape(cell)
        for index, cell in enumerate(row.cells)
    ]
    return [*map(escape, row.filters.values()), *cells]


def to_markdown(table: Table) -> str:
    """Return the title, a GitHub-flavoured table and the notes."""
    groups = table.column_groups or [""] * len(table.header)
    headings = [", ".join(filter(None, pair)) for pair in zip(groups, table.header, strict=True)]
    header = [*table.filter_headings, *headings]
    left_count = len(table.filter_headings) + table.text_column_count
    lines = [
        _format_markdown_row([_escape_markdown(heading) for heading in header]),
        "|" + "---|" * left_count + "--:|" * (len(header) - left_count),
        *(_format_markdown_row(_list_escaped_cells(row, _escape_markdown, "**%s**")) for row in table.rows),
    ]
    title = f"**{_escape_markdown(table.title)}**"
    return "\n\n".join([title, "\n".join(lines), *map(_escape_markdown, table.list_printed_notes())]) + "\n"


def to_latex(table: Table) -> str:
    """Return floats for `\\input`, scaled down if wider than the line. A long table spans several floats."""
    header = [*table.filter_headings, *table.header]
    left_count = len(table.filter_headings) + table.text_column_count
    column_specs = ["l"] * left_count + ["r"] * (len(header) - left_count)
    cells = [[*row.filters.values(), *row.cells] for row in table.rows]
    if table.wraps_text:
        for index, column in enumerate(zip(*cells, strict=True)):
            if max(map(len, column)) > _WRAP_WIDTH:
                column_specs[index] = "p{14em}"
    header_lines = [r"\toprule"]
    if table.column_groups:
        groups = table.merge_column_groups(len(table.filter_headings))
        group_cells = (rf"\multicolumn{{{width}}}{{c}}{{{_escape_latex(text)}}}" for text, width in groups)
        header_lines.append(" & ".join(group_cells) + r" \\")
    header_lines += [_format_latex_row([_escape_latex(heading) for heading in header]), r"\midrule"]

    environment = "table*" if len(header) > 8 or table.wraps_text else "table"  # `table*` spans two columns.
    line_counts = [
        max(len(wrap(cell, _WRAP_WIDTH)) for cell in row) if table.wraps_text else 1 for row in cells
    ]
    float_indices = [(end - 1) // _LINES_PER_FLOAT for end in accumulate(line_counts)]
    notes = _escape_latex(" ".join(table.list_printed_notes()))
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for float_index, indexed_rows in groupby(zip(float_indices, table.rows, strict=True), key=itemgetter(0)):
        lines += [
            *([r"\clearpage"] if float_index else []),  # LaTeX limits the number of pending floats.
            rf"\begin{{{environment}}}\centering\small",
            rf"\caption{{{_escape_latex(table.title)}{' (continued)' if float_index else ''}}}",
            *([] if float_index else [rf"\label{{{table.label or format_latex_label(table.name)}}}"]),
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(column_specs)}}}",
            *header_lines,
            *(
                _format_latex_row(_list_escaped_cells(row, _escape_latex, r"\textbf{\boldmath %s}"))
                for _, row in indexed_rows
            ),
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\par\smallskip{{\footnotesize\raggedright {notes}\par}}",
            rf"\end{{{environment}}}",
        ]
    return "\n".join(lines) + "\n"


@lru_cache(4096)
def _escape_markdown(text: str) -> str:
    # An underscore inside a word starts no emphasis, so `meta_rcnn` is left unescaped.
    return re.sub(r"[\\`*|<>&~$]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


@lru_cache(4096)
def _escape_latex(text: str) -> str:
    return re.sub(r"-(?=-)|'(?=')", r"\g<0>{}", " ".join(text.split()).translate(_LATEX_ESCAPES))


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
