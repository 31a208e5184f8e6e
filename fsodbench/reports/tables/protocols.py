"""Tables of a study's scores beside the published scores on the same protocol."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from fsodbench.analysis.storage.csv_tables import get_shots_sort_key
from fsodbench.reports.formatting import (
    DAGGER,
    FIXED_SHOTS_NOTE,
    IMPORTED_SUFFIX,
    INTERVAL_NOTE,
    NOT_RUN,
    Record,
    format_list,
    format_points,
    format_score,
    format_shots,
)
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.published_protocols import (
    CAVEATS,
    PROTOCOLS,
    REFERENCES,
    PublishedMethod,
    PublishedProtocol,
    load_published_methods,
    match_protocol,
)
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.table import Row, Table

_TEXT_HEADER = ("Method", "Source", "Backbone and pre-training")
_DATA_COLUMNS = (
    *("method", "source", "pretraining", "protocol", "shots", "metric"),
    *("mean", "low", "high", "seeds", "reference", "caveat"),
)
_PRETRAINING_NOTE = (
    "The rows differ in backbone and pre-training, so they compare systems, not methods alone."
)


@dataclass(frozen=True)
class _ProtocolStudy:
    study: StudyResults
    protocol: PublishedProtocol
    split: str

    def list_scores(self, method: str) -> list[Record]:
        """Return the method's rows of `study.summary` for the protocol's metric, with `_DATA_COLUMNS`."""
        cell = {"split": self.split, "group": "novel", "size": "all", "metric": self.protocol.metric}
        is_imported = method in self.study.imported_methods
        pretraining = "not recorded" if is_imported else self.study.info.get_pretraining(method)
        return [
            row | {"protocol": self.protocol.key, "pretraining": pretraining}
            for row in to_records(select_rows(self.study.summary, method=method, **cell))
        ]

    def build_row(self, method: str, scores: Sequence[Record], cells: Sequence[str]) -> Row:
        style = self.study.styles[method]
        name = style.name.removesuffix(IMPORTED_SUFFIX).removesuffix(DAGGER)
        pretraining = "; ".join(dict.fromkeys(score["pretraining"] for score in scores))
        return Row([name, scores[0]["source"], pretraining, *cells], colour=style.colour)


def build_protocol_tables(study: StudyResults) -> list[Table]:
    """Return a table with a column for each shot count, if `study` runs a published protocol."""
    if not (match := match_protocol(study)):
        return []
    protocol, split = match
    source = _ProtocolStudy(study, protocol, split)
    shot_counts = sorted({*protocol.shots, *study.shots}, key=get_shots_sort_key)
    rows, data = [], []
    for method in study.methods:
        if scores := source.list_scores(method):
            by_shots = {score["shots"]: score for score in scores}
            seed_counts = dict.fromkeys(study.format_seed_count(method, (split, shots)) for shots in by_shots)
            cells = [*(format_score(by_shots.get(shots)) for shots in shot_counts), ", ".join(seed_counts)]
            rows.append(source.build_row(method, scores, cells))
            data += scores
    published = [method for method in load_published_methods() if protocol.key in method.scores]
    for entry in published:
        texts = {str(shots): text for shots, text in entry.scores[protocol.key].items()}
        rows.append(_build_published_row(entry, [*(texts.get(str(shots), "") for shots in shot_counts), ""]))
    notes = [
        *study.warnings,
        f"Measured: {study.scale_description}; shots: {study.info.protocol.shot_source}. {INTERVAL_NOTE}",
        *[FIXED_SHOTS_NOTE] * study.info.has_fixed_shots,
        *_list_notes(published, [protocol]),
    ]
    return [
        Table(
            "published",
            "paper",
            f"{protocol.title}: {protocol.metric_name} beside published scores",
            [*_TEXT_HEADER, *map(format_shots, shot_counts), "Seeds"],
            rows,
            _build_frame(data, published, [protocol]),
            notes,
            text_column_count=len(_TEXT_HEADER),
        )
    ]


def build_protocol_overview(
    studies: Iterable[StudyResults], methods: Sequence[str] | None = None, *, main_only: bool = False
) -> Table | None:
    """Return a table with a column for each protocol that `studies` run, or None if they run none.

    A cell holds the means at the protocol's shot counts. `methods` selects and orders the studies' methods,
    and `main_only` omits the minor published ones. Of several studies of one protocol, the first is used.
    """
    by_protocol: dict[PublishedProtocol, _ProtocolStudy] = {}
    for study in studies:
        if match := match_protocol(study):
            by_protocol.setdefault(match[0], _ProtocolStudy(study, *match))
    protocols = [protocol for protocol in PROTOCOLS if protocol in by_protocol]
    if not protocols:
        return None
    sources = [by_protocol[protocol] for protocol in protocols]
    rows, data = [], []
    for method in methods or dict.fromkeys(name for source in sources for name in source.study.methods):
        columns = [
            [score for score in source.list_scores(method) if score["shots"] in source.protocol.shots]
            for source in sources
        ]
        if scores := [score for column in columns for score in column]:
            source = next(source for source, column in zip(sources, columns, strict=True) if column)
            rows.append(source.build_row(method, scores, list(map(_format_means, protocols, columns))))
            data += scores
    published = [
        entry
        for entry in load_published_methods()
        if (entry.is_main or not main_only) and any(protocol.key in entry.scores for protocol in protocols)
    ]
    for entry in published:
        cells = [" / ".join(entry.scores.get(protocol.key, {}).values()) for protocol in protocols]
        rows.append(_build_published_row(entry, cells))
    notes = [warning for source in sources for warning in source.study.warnings]
    if seed_counts := sorted({score["seeds"] for score in data}):
        noun = "seed" if seed_counts == [1] else "seeds"
        notes.append(f"Measured scores are means of {' or '.join(map(str, seed_counts))} {noun}.")
    shot_sources = [
        f"{source.protocol.name}, {source.study.info.protocol.shot_source}"
        + " (seeds vary training only)" * source.study.info.has_fixed_shots
        for source in sources
    ]
    notes.append(f"Shots: {'; '.join(shot_sources)}.")
    headings = [
        f"{protocol.name}, {protocol.metric_name} at {' / '.join(map(str, protocol.shots))} shots"
        for protocol in protocols
    ]
    return Table(
        "published",
        "paper",
        "Scores on published protocols",
        [*_TEXT_HEADER, *headings],
        rows,
        _build_frame(data, published, protocols),
        [*dict.fromkeys(notes), *_list_notes(published, protocols)],
        text_column_count=len(_TEXT_HEADER),
    )


def _format_means(protocol: PublishedProtocol, scores: Sequence[Record]) -> str:
    means = {score["shots"]: format_points(score["mean"]) for score in scores}
    return " / ".join(means.get(shots, NOT_RUN) for shots in protocol.shots) if means else NOT_RUN


def _build_published_row(entry: PublishedMethod, cells: Sequence[str]) -> Row:
    citations = ", ".join(str(list(REFERENCES).index(key) + 1) for key in entry.references)
    return Row([entry.name, f"published [{citations}]", entry.pretraining, *cells])


def _list_notes(published: Sequence[PublishedMethod], protocols: Sequence[PublishedProtocol]) -> list[str]:
    citations = [
        f"[{number}] {text}"
        for number, (key, text) in enumerate(REFERENCES.items(), 1)
        if any(key in entry.references for entry in published)
    ]
    caveats = [
        f"{format_list(names)}: {text}."
        for key, text in CAVEATS.items()
        if (names := [entry.name for entry in published if entry.caveat == key])
    ]
    protocol_notes = [note for protocol in protocols for note in protocol.notes]
    return [
        _PRETRAINING_NOTE,
        f"Published scores are from {'; '.join(citations)}.",
        *caveats,
        *protocol_notes,
    ]


def _build_frame(
    scores: Sequence[Record], published: Sequence[PublishedMethod], protocols: Sequence[PublishedProtocol]
) -> pd.DataFrame:
    """Return the studies' `scores`, then the published ones, all as fractions."""
    records = [
        {"method": entry.name, "source": "published", "pretraining": entry.pretraining}
        | {"protocol": protocol.key, "shots": shots, "metric": protocol.metric, "mean": float(text) / 100}
        | {"reference": "; ".join(map(REFERENCES.__getitem__, entry.references))}
        | {"caveat": CAVEATS.get(entry.caveat)}
        for entry in published
        for protocol in protocols
        for shots, text in entry.scores.get(protocol.key, {}).items()
    ]
    return pd.DataFrame([*scores, *records], columns=list(_DATA_COLUMNS))
