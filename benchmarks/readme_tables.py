"""Regenerate the tables of README.md and reports/README.md, and README.md's figure, from reports/.

Each table is the region between `<!-- generated: NAME -->` and `<!-- end generated -->`.

Usage: python benchmarks/readme_tables.py
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from fsodbench import export_scores
from fsodbench.reports.formatting import DAGGER, format_difference, format_number, format_score
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.glossary import get_caveat
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.protocols import build_protocol_overview

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "reports/README.md")
REGION_PATTERN = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end generated -->)", re.DOTALL)

FIGURE_PATH = ROOT / "docs/ap50_by_size.png"
FIGURE_METHODS = ("meta_rcnn", "drd", "ffa", "frw", "dana", "xqsa")

PROTOCOL_STUDIES = ("cd-fsod/uodd", "cd-fsod/clipart1k", "nwpu-sae")

# Each row is a claim code, a description, a study, a method and its baseline.
ABLATIONS = (
    ("F1", "B-CAS instead of class-specific sampling", "voc-claims", "bcas", "meta_rcnn"),
    ("F1", "B-CAS instead of random sampling", "voc-claims", "bcas", "vfa_sampling"),
    ("F2", "Adding NLF", "voc-claims", "bcas_nlf", "bcas"),
    ("F3", "Then adding FFA", "voc-claims", "ffa", "bcas_nlf"),
    ("F4", "FFA instead of direct matching", "voc-claims", "ffa", "drd"),
    ("F4", "FFA instead of direct matching", "scenes-size", "ffa", "drd"),
    ("F6", "Weighted shots instead of their mean", "voc-claims", "ffa", "ffa_mean_shots"),
    ("F7", "Copied queries instead of random ones", "voc-claims", "ffa", "ffa_no_transfer"),
    ("X2", "Large shots instead of small ones", "scenes-claims", "xqsa_large_shots", "xqsa_small_shots"),
    ("X5", "Alignment instead of FRW's gate", "scenes-claims", "xqsa_alignment", "frw"),
    ("X5", "Then adding fusion", "scenes-claims", "xqsa_fusion", "xqsa_alignment"),
    ("X5", "Then adding self-attention", "scenes-claims", "xqsa", "xqsa_fusion"),
)


@cache
def load_study(name: str) -> StudyResults:
    return StudyResults(ROOT / "reports" / name)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> str:
    header_line, *lines = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    separator = "|" + "---|" * text_column_count + "--:|" * (len(header) - text_column_count)
    return "\n".join([header_line, separator, *lines])


def format_gmacs(study: StudyResults, method: str) -> str:
    return format_number(select_rows(study.get_costs(("1", 10)), method=method)["gmacs"].item(), ".2f")


def format_gain(study: StudyResults, method: str, baseline: str, size: str = "all") -> str:
    """Format the paired difference in novel AP50 at 10 shots."""
    rows = select_rows(study.paired_differences, method=method, baseline=baseline, shots=10)
    (row,) = to_records(select_rows(rows, group="novel", size=size, metric="ap50"))
    return format_difference(row)


def build_protocol_table() -> str:
    table = build_protocol_overview(map(load_study, PROTOCOL_STUDIES), main_only=True)
    rows = [list(row.cells) for row in table.rows]
    rows[0][:3] = [
        "[MaskProto](methods/mask_proto.md), ours",
        "measured",
        "DINOv2-B, SAM 2.1-T and DETR, COCO",
    ]
    return format_table(table.header, rows, table.text_column_count)


def format_method_row(study: StudyResults, method: str) -> list[str]:
    """A method's name and any caveat, then its AP50 at 10 shots: novel by size, and base."""
    name = study.styles[method].name.removesuffix(DAGGER)
    caveat = get_caveat(study, method)
    scores = [study.get_score(method, ("1", 10), size=size) for size in ("all", "small", "large")]
    scores.append(study.get_score(method, ("1", 10), group="base"))
    return [f"{name}, {caveat.tag}" if caveat else name, *map(format_score, scores)]


def build_headline_table() -> str:
    study = load_study("voc-laptop")
    means = {
        method: score["mean"] for method in study.methods if (score := study.get_score(method, ("1", 10)))
    }
    del means["scalemix"]  # Its difference from XQSA is unresolved; reports/README.md compares them.
    rows = [format_method_row(study, method) for method in sorted(means, key=means.__getitem__, reverse=True)]
    return format_table(["Method", "Novel", "Novel, small third", "Novel, large third", "Base"], rows)


def build_roads_table() -> str:
    study = load_study("roads-laptop")
    rows = [format_method_row(study, method) for method, _ in study.scored_seeds]
    return format_table(["Method", "Novel", "Novel, small", "Novel, large", "Base"], rows)


def build_proto_rcnn_table() -> str:
    rows = []
    for name in ("voc-laptop", "voc-splits", "nwpu-laptop", "roads-mining"):
        study = load_study(name)
        for split, shots in study.settings:
            scores = [study.get_score("proto_rcnn", (split, shots), size=size) for size in ("all", "small")]
            rows.append([f"`{name}`", split, str(shots), *map(format_score, scores)])
    return format_table(["Study", "Split", "Shots", "Novel AP50", "Small objects"], rows)


def build_scalemix_table() -> str:
    rows = []
    for name in ("scenes-size", "nwpu-laptop", "voc-laptop"):
        study = load_study(name)
        gains = [format_gain(study, "scalemix", "xqsa", size) for size in ("small", "large")]
        rows.append([f"`{name}`", *gains, format_gmacs(study, "scalemix"), format_gmacs(study, "xqsa")])
    return format_table(["Study", "Small objects", "Large objects", "ScaleMix GMACs", "XQSA GMACs"], rows)


def build_ablation_table() -> str:
    rows = [
        [claim, description, f"`{name}`", format_gain(load_study(name), method, baseline)]
        for claim, description, name, method, baseline in ABLATIONS
    ]
    return format_table(["Claim", "Change", "Study", "Points of novel AP50"], rows, text_column_count=3)


TABLE_BUILDERS: dict[str, Callable[[], str]] = {
    "protocols": build_protocol_table,
    "headline": build_headline_table,
    "roads": build_roads_table,
    "proto_rcnn": build_proto_rcnn_table,
    "scalemix": build_scalemix_table,
    "ablations": build_ablation_table,
}


def update_regions(text: str) -> str:
    """Return `text` with the content of each marked region regenerated."""
    return REGION_PATTERN.sub(lambda match: f"{match[1]}\n{TABLE_BUILDERS[match[2]]()}\n\n{match[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(update_regions(page.read_text(encoding="utf-8")), encoding="utf-8")
    export_scores(ROOT / "reports/voc-laptop", FIGURE_PATH, methods=FIGURE_METHODS, layout="sizes")
