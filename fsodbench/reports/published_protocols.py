"""Published protocols that a study can run exactly, their published scores, and the studies that run them."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fsodbench.reports.frames import select_rows
from fsodbench.reports.study import StudyResults

REFERENCES = {
    "fsod_vfm": "Table 3 of FSOD-VFM, arXiv 2602.03137",
    "ft_fsod": "the README of FT-FSOD, arXiv 2603.28182",
    "dig_fsod": "Table II of DIG-FSOD, arXiv 2511.18031",
}
CAVEATS = {
    "xiong": "from Xiong (2023); the backbone is inferred, and the shots may differ",
    "test_selection": "its UODD configuration selects its checkpoint on the test file",
}


@dataclass(frozen=True, kw_only=True)
class PublishedProtocol:
    """A test set with its shot counts and metric. Counts are of the base, then the novel classes."""

    key: str  # Its column in `published_protocols.csv`.
    name: str
    title: str
    test_count: int
    class_counts: tuple[int, int]
    object_counts: tuple[int, int]
    shots: tuple[int, ...] = (1, 5, 10)
    rule: str = "coco"
    metric: str = "ap"
    metric_name: str = "AP"
    notes: tuple[str, ...] = ()


PROTOCOLS = (
    PublishedProtocol(
        key="uodd",
        name="UODD",
        title="CD-FSOD's UODD",
        test_count=506,
        class_counts=(0, 3),
        object_counts=(0, 3218),
    ),
    PublishedProtocol(
        key="clipart1k",
        name="Clipart1k",
        title="CD-FSOD's Clipart1k",
        test_count=500,
        class_counts=(0, 20),
        object_counts=(0, 1526),
        notes=("Clipart1k's classes are among COCO's, so a COCO-trained detector has seen them.",),
    ),
    PublishedProtocol(
        key="nwpu",
        name="NWPU",
        title="NWPU VHR-10 with SAE-FSDet's lists",
        test_count=163,
        class_counts=(7, 3),
        object_counts=(616, 426),
        shots=(3, 5, 10, 20),
        rule="voc07",
        metric="ap50",
        metric_name="novel AP50",
        notes=(
            "The source of NWPU's scores says that it follows SAE-FSDet, but does not name its shot lists.",
        ),
    ),
)


@dataclass(frozen=True)
class PublishedMethod:
    name: str
    pretraining: str  # The backbone and its pre-training.
    references: tuple[str, ...]  # Keys of `REFERENCES`.
    caveat: str  # A key of `CAVEATS`, or empty.
    is_main: bool  # Whether short tables include it.
    scores: dict[str, dict[int, str]]  # By protocol key, then shot count: points, exactly as printed.


@cache
def load_published_methods() -> tuple[PublishedMethod, ...]:
    lines = Path(__file__).with_suffix(".csv").read_text(encoding="utf-8").splitlines()
    return tuple(
        PublishedMethod(
            row["method"],
            row["pretraining"],
            tuple(row["references"].split()),
            row["caveat"],
            row["is_main"] == "true",
            {
                protocol.key: dict(zip(protocol.shots, row[protocol.key].split(), strict=True))
                for protocol in PROTOCOLS
                if row[protocol.key]
            },
        )
        for row in csv.DictReader(lines)
    )


def match_protocol(study: StudyResults) -> tuple[PublishedProtocol, str] | None:
    """Return the protocol that `study` runs and the study's split for it, or None.

    The test set is identified by its image, class and object counts, so no subset matches. The study must
    also use the protocol's AP rule, and read the shots of every class from files.
    """
    actual = study.info.protocol
    if actual.dev or actual.shot_source.startswith(("drawn", "novel classes' lists")):
        return None
    for protocol in PROTOCOLS:
        has_same_rule = actual.rule == protocol.rule and (
            actual.rule != "coco" or actual.max_detections == 100
        )
        if actual.test_count != protocol.test_count or not has_same_rule:
            continue
        for split, groups in study.info.splits.items():
            rows = select_rows(study.summary, split=split, size="all")
            counts = [
                (len(groups.get(group, ())), max(select_rows(rows, group=group)["objects"], default=0))
                for group in ("base", "novel")
            ]
            if counts == list(zip(protocol.class_counts, protocol.object_counts, strict=True)):
                return protocol, split
    return None
