"""Write one table or figure of selected scores, for a paper."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsodbench.analysis.storage.csv_tables import encode_csv
from fsodbench.data.files import write_file
from fsodbench.data.overwrite import CHECKSUM_PLACEHOLDER, check_not_input, check_output_file, embed_checksum
from fsodbench.errors import UserError
from fsodbench.reports.discovery import load_studies
from fsodbench.reports.plots.rendering import use_paper_style
from fsodbench.reports.plots.selected import render_selected_figure
from fsodbench.reports.selection import Selection
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.annotations import annotate_table
from fsodbench.reports.tables.leaderboard import build_leaderboard
from fsodbench.reports.tables.table import Table, check_latex_label, format_latex_label, to_latex, to_markdown

_FIGURE_SUFFIXES = (".png", ".pdf")
# The last line of a file identifies unmodified output. PNG readers ignore it, and CSV has no comments.
_CHECKSUM_LINES = {
    ".tex": f"% {CHECKSUM_PLACEHOLDER}\n",
    ".md": f"\n<!-- {CHECKSUM_PLACEHOLDER} -->\n",
    ".csv": "",
    **dict.fromkeys(_FIGURE_SUFFIXES, f"%{CHECKSUM_PLACEHOLDER}\n"),
}


def export_scores(
    study_or_dir: str | Path,
    path: str | Path,
    *,
    caption: str | None = None,
    label: str | None = None,
    overwrite: bool = False,
    **selection: Any,
) -> Path:
    """Write a table (.tex, .md, .csv) or a figure (.pdf, .png) of a study's scores, and return its path.

    `selection` takes `methods`, `metric`, `layout` (shots, sizes or sweep), `group`, `size`, `shots`,
    `splits`, `setting` and `interval` (margin, bounds, std or none). `label` is the LaTeX table's.
    """
    path = Path(path)
    if (suffix := path.suffix.lower()) not in _CHECKSUM_LINES:
        raise UserError(f"The output's name must end in one of {', '.join(_CHECKSUM_LINES)}, got {path}.")
    studies = load_studies(study_or_dir)
    check_not_input([path], (file for study in studies for file in study.directory.glob("*.csv")))
    check_output_file(path, overwrite=overwrite)
    selected = Selection(**selection)
    table = build_selected_table(studies, selected, caption, label)
    if suffix in _FIGURE_SUFFIXES:
        if caption or label or selected.interval != Selection().interval:
            raise UserError(f"`caption`, `label` and `interval` apply to tables, but {path} is a figure.")
        if len(studies) > 1:
            raise UserError(f"A figure shows one study, but {study_or_dir} holds {len(studies)}.")
        with use_paper_style():
            content = render_selected_figure(studies[0], selected).files[suffix[1:]]
    elif suffix == ".csv":
        content = encode_csv(table.data)
    else:
        content = (to_latex(table) if suffix == ".tex" else to_markdown(table)).encode()
    write_file(path, embed_checksum(content + _CHECKSUM_LINES[suffix].encode()))
    return path


def build_selected_table(
    studies: Sequence[StudyResults],
    selection: Selection,
    caption: str | None = None,
    label: str | None = None,
) -> Table:
    """Validate `selection`, and return its table with the methods' caveats."""
    selection.validate(studies)
    table = build_leaderboard(studies, selection)
    if not table.rows:
        raise UserError(f"The selection has no scores in {', '.join(study.name for study in studies)}.")
    if label is None:
        names = [study.info.name for study in studies]
        label = format_latex_label(
            *names, selection.group, selection.metric, selection.size, selection.layout
        )
    check_latex_label(label)
    return replace(annotate_table(table, studies), title=caption or table.title, label=label)
