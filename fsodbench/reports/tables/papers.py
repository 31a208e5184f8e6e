"""Tables in the papers' layouts, with each measured row under the corresponding published row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from fsodbench.analysis.summary import summarise
from fsodbench.reports.formatting import (
    DAGGER,
    INTERVAL_NOTE,
    NOT_RUN,
    OBJECT_COUNT_NOTE,
    Record,
    format_hardware,
    format_heading,
    format_number,
    format_score,
    format_shots,
)
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.published import CITATIONS, list_deviations, load_published_values, match_paper_splits
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.table import Row, Table

_EPISODIC_NOTE = (
    "XQSA's numbers are scored on sampled episodes: a class is tested on few negative images, images without "
    "detections are dropped, and supports come from the test set. That inflates AP, so they cannot be "
    "compared with scores on a full test set."
)
_CLIP_NOTE = (
    "The released COCO configurations of FPD and VFA rescore novel detections with CLIP, which FPD's paper "
    "does not mention. Their published values very likely include that; the measured values do not."
)
_BASELINE_NOTE = (
    "The measured Meta R-CNN follows the baseline of FPD's Table 3, which is far above the published row."
)
_SINGLE_RUN_NOTE = "A measured single run is the study's first seed."
_COST_NOTE = (
    "Parameters are those that base training updates. FLOPs are twice MACs; the published rows seem to use "
    "different numbers of proposals. Published speeds are from an RTX 3090."
)
# By published metric: the heading, the column of `cost.csv`, and the factor to the paper's unit.
_COST_COLUMNS = {
    "params_M": ("Params (M)", "params_trainable", 1e-6),
    "GFLOPs": ("GFLOPs", "gmacs", 2.0),
    "FPS": ("Images/s", "fps", 1.0),
}


@dataclass(frozen=True)
class Layout:
    """The structure of a published table."""

    title: str
    columns: tuple[str, ...]  # Columns of `published.csv`: the upper heading, if two, then the lower one.
    # By published method and variant: the label in a study, and the display name.
    method_labels: dict[tuple[str, str], tuple[str, str]]
    group_column: str | None = None  # The column by which rows are grouped.
    notes: Sequence[str] = ()


_FULL_VARIANT = "B-CAS+NLF+FFA"
_FPD_COMPARED_METHODS = {
    (name, ""): (label, name)
    for name, label in {
        "TFA w/ cos": "tfa",
        "MPSR": "mpsr",
        "Retentive": "retentive",
        "FSCE": "fsce",
        "FADI": "fadi",
        "DeFRCN": "defrcn",
        "FSDetView": "fsdetview",
        "DCNet": "dcnet",
        "Meta FR-CNN": "meta_frcnn",
        "Meta-DETR": "meta_detr",
        "FCT": "fct",
        "VFA": "vfa",
        "Meta R-CNN": "meta_rcnn",
        "FPD": "ffa",
    }.items()
}
LAYOUTS = {
    "fpd:1": Layout(
        "FPD Table 1: novel AP50 on VOC",
        ("split", "shots"),
        _FPD_COMPARED_METHODS,
        "runs",
        (_SINGLE_RUN_NOTE, _BASELINE_NOTE),
    ),
    "fpd:2": Layout(
        "FPD Table 2: novel AP on COCO",
        ("shots",),
        _FPD_COMPARED_METHODS,
        "runs",
        (_SINGLE_RUN_NOTE, _CLIP_NOTE),
    ),
    "fpd:3": Layout(
        "FPD Table 3: novel AP50 on VOC split 1, adding one part at a time",
        ("shots",),
        {
            ("Baseline", ""): ("meta_rcnn", "Baseline"),
            ("FPD", "B-CAS"): ("bcas", "+ B-CAS"),
            ("FPD", "B-CAS+NLF"): ("bcas_nlf", "+ B-CAS + NLF"),
            ("FPD", _FULL_VARIANT): ("ffa", "+ B-CAS + NLF + FFA"),
        },
    ),
    "fpd:4": Layout(
        "FPD Table 4: novel AP50 on VOC split 1, direct matching against FFA",
        ("shots",),
        {
            ("Baseline*", "B-CAS+NLF"): ("bcas_nlf", "B-CAS + NLF"),
            ("Directly Match", "B-CAS+NLF+DRD"): ("drd", "+ direct match"),
            ("FPD", _FULL_VARIANT): ("ffa", "+ FFA"),
        },
    ),
    "fpd:5": Layout(
        "FPD Table 5: cost with VOC's 20 classes and COCO's 80",
        ("dataset", "metric"),
        {
            ("Baseline", ""): ("meta_rcnn", "Baseline"),
            ("FPD", ""): ("ffa", "FPD"),
            ("Directly Match", ""): ("drd", "Direct match"),
        },
        notes=(_COST_NOTE,),
    ),
    "xqsa:1": Layout(
        "XQSA Table 1: AP50 by object size, 10 shots",
        ("classes", "size"),
        {(name, ""): (name.lower(), name) for name in ("FRW", "DANA", "XQSA")},
        "dataset",
        (_EPISODIC_NOTE,),
    ),
    "xqsa:2": Layout(
        "XQSA Table 2: AP50 on DOTA, 10 shots, adding one part at a time",
        ("classes",),
        {
            ("Baseline", ""): ("frw", "Baseline"),
            ("XQSA", "alignment"): ("xqsa_alignment", "+ cross-scale alignment"),
            ("XQSA", "alignment+fusion"): ("xqsa_fusion", "+ fusion"),
            ("XQSA", "alignment+fusion+self-attention"): ("xqsa", "+ self-attention"),
        },
        notes=(_EPISODIC_NOTE, "The published baseline is not named; the measured one is FRW."),
    ),
}


@dataclass(frozen=True)
class _PaperRow:
    """A row of a paper's table. Each cell has the columns of `published.csv`, and its formatted `text`."""

    leading_cells: Sequence[str]
    source: str
    cells: Sequence[Record | None]
    colour: str | None = None

    def to_row(self, *, include_seeds: bool) -> Row:
        placeholder = "" if self.source == "published" else NOT_RUN
        texts = [cell["text"] if cell else placeholder for cell in self.cells]
        if include_seeds:
            texts.append(
                ", ".join(dict.fromkeys(cell["seeds"] for cell in self.cells if cell and "seeds" in cell))
            )
        return Row([*self.leading_cells, self.source, *texts], colour=self.colour)


def filter_by_dataset(studies: Sequence[StudyResults], dataset: str) -> list[StudyResults]:
    """Return the studies that have one of the published splits of `dataset`."""
    return [study for study in studies if match_paper_splits(study, dataset.lower())]


def build_paper_table(key: str, studies: Sequence[StudyResults]) -> Table:
    """Return `LAYOUTS[key]` for the first study. The other studies fill the rows of other datasets."""
    layout = LAYOUTS[key]
    paper, table_number = key.split(":")
    is_cost_table = key == "fpd:5"
    published = select_rows(load_published_values(), source=paper, table=table_number)
    if key == "fpd:2":
        published = published.assign(variant="")  # It holds the method's family, which identifies no row.
    columns = to_records(published.drop_duplicates(list(layout.columns)))

    rows: list[_PaperRow] = []
    notes: list[str] = []
    for group in published[layout.group_column].unique() if layout.group_column else [""]:
        group_key = {layout.group_column: group} if layout.group_column else {}
        group_cells = select_rows(published, **group_key)
        dataset = None if is_cost_table else group_cells["dataset"].iloc[0].lower()
        sources = filter_by_dataset(studies, group) if layout.group_column == "dataset" else studies[:1]
        notes += [describe_reproduction_status(study, paper, dataset) for study in sources]
        notes += [note for study in sources for note in study.format_pretraining_notes()]
        published_methods = group_cells[["method", "variant"]].itertuples(index=False, name=None)
        for method, variant in dict.fromkeys([*published_methods, *layout.method_labels]):
            label, name = layout.method_labels.get((method, variant), (None, method))
            leading_cells = [*group_key.values(), name]
            expected_cells = [
                column | group_key | {"method": method, "variant": variant} for column in columns
            ]
            method_cells = select_rows(group_cells, method=method, variant=variant)
            rows += _build_published_rows(leading_cells, expected_cells, layout, method_cells)
            if label:
                rows += _build_measured_rows(leading_cells, expected_cells, label, sources, dataset)

    data = [cell | {"source": row.source.replace(DAGGER, "")} for row in rows for cell in row.cells if cell]
    if is_cost_table:
        costs = to_records(studies[0].get_table("cost"))
        notes += [f"Measured speeds are from {format_hardware(cost)}." for cost in costs]
    else:
        notes += [INTERVAL_NOTE, *(OBJECT_COUNT_NOTE for cell in data if cell.get("too_few"))]
    leading = [*([format_heading(layout.group_column)] if layout.group_column else []), "Method", "Source"]
    trailing = [] if is_cost_table else ["Seeds"]
    upper, lower = (
        [_format_column_heading(name, column[name]) for column in columns]
        for name in (layout.columns[0], layout.columns[-1])
    )
    return Table(
        f"{paper}_table{table_number}",
        "paper",
        layout.title,
        [*leading, *lower, *trailing],
        [row.to_row(include_seeds=not is_cost_table) for row in rows],
        pd.DataFrame(data).reindex(columns=[*published.columns.drop("table"), "low", "high", "seeds"]),
        [*dict.fromkeys(notes), *layout.notes, CITATIONS[paper]],
        column_groups=[*[""] * len(leading), *upper, *[""] * len(trailing)]
        if len(layout.columns) > 1
        else (),
        text_column_count=len(leading),
    )


def _build_published_rows(
    leading_cells: Sequence[str], expected_cells: Sequence[Record], layout: Layout, published: pd.DataFrame
) -> Iterator[_PaperRow]:
    by_column = {
        tuple(cell[name] for name in layout.columns): cell
        | {"text": cell["value"], "value": float(cell["value"])}
        for cell in to_records(published)
    }
    if by_column:
        cells = [by_column.get(tuple(cell[name] for name in layout.columns)) for cell in expected_cells]
        yield _PaperRow(leading_cells, "published", cells)


def _build_measured_rows(
    leading_cells: Sequence[str],
    expected_cells: Sequence[Record],
    label: str,
    studies: Sequence[StudyResults],
    dataset: str | None,
) -> list[_PaperRow]:
    """Return a row for each study that ran `label`, or one row of "not run" if none did."""
    build_cell = _build_score_cell if dataset else _build_cost_cell
    rows = []
    for study in studies:
        cells = [build_cell(study, label, cell) for cell in expected_cells]
        if any(cells):
            source = "imported" if label in study.imported_methods else "measured"
            source += DAGGER * (label in study.info.pretraining)
            source += f" in {study.directory.name}" * (len(studies) > 1)
            source += ", not a reproduction" * bool(
                list_deviations(study, expected_cells[0]["source"], dataset)
            )
            rows.append(_PaperRow(leading_cells, source, cells, study.styles[label].colour))
    return rows or [_PaperRow(leading_cells, "ours", [None] * len(expected_cells))]


def describe_reproduction_status(study: StudyResults, paper: str, dataset: str | None) -> str:
    """Return a note that says whether `study` reproduces `paper`, with its deviations if it does not."""
    if deviations := list_deviations(study, paper, dataset):
        return f"The study {study.info.name} is not a reproduction: {'; '.join(deviations)}."
    evaluation = f" on the full test set; its shots: {study.info.protocol.shot_source}" if dataset else ""
    return f"The study {study.info.name} ran the paper's recipe{evaluation}."


def _format_column_heading(column: str, value: str) -> str:
    if column == "metric":
        return _COST_COLUMNS[value][0]
    if column == "shots":
        return format_shots(int(value))
    return f"Split {value}" if column == "split" else value if column == "dataset" else value.capitalize()


def _build_score_cell(study: StudyResults, label: str, cell: Record) -> Record | None:
    """Return the measured counterpart of a published `cell`, in the paper's units."""
    split = match_paper_splits(study, cell["dataset"].lower()).get(cell["split"] or "1", "")
    setting = split, int(cell["shots"])
    score = study.get_score(label, setting, cell["classes"], cell["size"], cell["metric"].lower())
    if score is None:
        return None
    seed_count = study.format_seed_count(label, setting)
    if LAYOUTS[f"{cell['source']}:{cell['table']}"].group_column == "runs":
        if cell["runs"] == "single":
            keys = {key: score[key] for key in ("method", "split", "shots", "group", "size", "metric")}
            first_seed = select_rows(study.get_table("scores"), **keys, seed=study.info.seeds[0])
            score = next(iter(to_records(summarise(first_seed))), None)
            seed_count = "1"
        if score is None or (cell["runs"] == "multiple" and score["seeds"] < 2):
            return None
    values = {"value": 100 * score["mean"], "low": 100 * score["low"], "high": 100 * score["high"]}
    return cell | values | {"text": format_score(score), "seeds": seed_count, "too_few": score["too_few"]}


def _build_cost_cell(study: StudyResults, label: str, cell: Record) -> Record | None:
    _, column, factor = _COST_COLUMNS[cell["metric"]]
    class_count = {"VOC": 20, "COCO": 80}[cell["dataset"]]
    values = select_rows(study.get_table("cost"), method=label, classes=class_count)[column].dropna()
    if values.empty:
        return None
    value = factor * values.iloc[0]
    return cell | {"value": value, "text": format_number(value, ".2f")}
