"""Mapping the class names and category ids of a detection file to the truth's classes.

Tools number classes differently: with the truth's ids, from 0, from 1, or with COCO's 91 ids. A numbering is
valid if it covers every id in the file. Among valid numberings the file format's convention applies, unless
the classes of the objects that the detections overlap contradict it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from fsodbench.analysis.readers.detection_rows import Id
from fsodbench.data.boxes import compute_iou
from fsodbench.data.catalog import CLASSES
from fsodbench.data.files import format_truncated_list
from fsodbench.data.names import find_class, match_class
from fsodbench.errors import DataError, format_unknown_name
from fsodbench.types import Detections, ImageSet

# `pycocotools`: results for a COCO truth that use its image ids. `ultralytics`: rows whose `image_id` is the
# stem of their `file_name`; the releases that write `file_name` count classes from 1.
IdConvention = Literal["pycocotools", "ultralytics", "results", "yolo"]
Numbering = dict[Id, int]  # From a category id to a label.
Overlaps = Counter[tuple[Id, int]]  # Object counts by (the detection's category id, the object's label).

UNSCORED = -1  # The label of a known category that is not among the truth's classes.
_TRUTH_IDS, _FROM_0, _FROM_1, _COCO_IDS = "the truth's ids", "from 0", "from 1", "COCO's 91 ids"
_COCO_CATEGORY_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_MIN_OVERLAP_COUNT = 10  # Fewer overlapping objects never override a convention.
_SAMPLE_SIZE = 2000
_CLASS_NUMBER = re.compile(r"(0|[1-9][0-9]{0,9})(\.0)?")
_NAME_HINT = (
    "Name the classes with `category_name` in each row or a COCO file with `categories`, "
    "or with a classes.txt beside YOLO files."
)


class UnknownIdError(DataError):
    """No numbering explains `category_id`."""

    def __init__(self, message: str, category_id: Id) -> None:
        super().__init__(message)
        self.category_id = category_id


class ClassIndex:
    """Resolves names to labels directly. Labels found by id are provisional until `resolve_labels`."""

    def __init__(
        self,
        truth: ImageSet,
        *,
        names: Iterable[str] = (),
        category_ids: Iterable[Id] = (),
        convention: IdConvention = "results",
    ) -> None:
        """`names` are all the class names in the file, and `category_ids` its ids that have no name."""
        self._truth = truth
        self._convention = convention
        self._category_ids = list(dict.fromkeys(category_ids))
        self._numberings = _list_numberings(truth, self._category_ids)
        self._valid_keys = [
            key for key, numbering in self._numberings.items() if len(numbering) == len(self._category_ids)
        ]
        # VOC and DOTA files list no classes. An extra name is no misspelling if every class is named too.
        self._allows_extra_names = not truth.category_ids and set(truth.classes) <= {
            match_class(name, truth.classes) for name in set(names)
        }

    def find_by_name(self, name: str) -> int:
        truth = self._truth
        if match_class(name, truth.classes) is None and (
            self._allows_extra_names
            or match_class(name, list(truth.category_ids | truth.parent_category_ids))
        ):
            return UNSCORED
        return truth.classes.index(find_class(name, truth.classes))

    def find_by_id(self, category_id: Id) -> int:
        if not self._valid_keys and category_id not in self._numberings[_TRUTH_IDS]:
            raise self._build_unknown_id_error(category_id)
        return len(self._truth.classes) + self._category_ids.index(category_id)

    def resolve_labels(self, detections: Detections, notes: list[str]) -> Detections:
        """Replace provisional labels, and remove the detections of unscored categories."""
        class_count = len(self._truth.classes)
        if self._category_ids:
            key = self._choose_numbering(detections[detections.label >= class_count], notes)
            numbering = self._numberings[key]
            if numbering != self._numberings[_TRUTH_IDS]:
                pairs = [(i, numbering[i]) for i in sorted(numbering, key=str) if numbering[i] != UNSCORED]
                examples = format_truncated_list(
                    (f"{i} is {self._truth.classes[label]!r}" for i, label in pairs), 3
                )
                notes.append(f"Category ids were read as numbered {_describe_numbering(key)}: {examples}.")
            labels = np.array([*range(class_count), *map(numbering.get, self._category_ids), UNSCORED])
            detections = replace(detections, label=labels[detections.label])
        if unscored_count := int((detections.label == UNSCORED).sum()):
            notes.append(f"Detections of categories that the truth does not score: {unscored_count:,}.")
            return detections[detections.label != UNSCORED]
        return detections

    def _get_default_numbering(self) -> str | None:
        is_zero_based = _is_zero_based(self._truth)
        if self._convention == "yolo":
            keys = [_TRUTH_IDS] if is_zero_based else []
        elif self._convention == "ultralytics" and is_zero_based:
            keys = [_FROM_1, _TRUTH_IDS]
        else:
            keys = [_TRUTH_IDS]
        return next((key for key in keys if key in self._valid_keys), None)

    def _choose_numbering(self, detections: Detections, notes: list[str]) -> str:
        numberings = self._numberings
        default_key = self._get_default_numbering()
        if default_key and all(numberings[key] == numberings[default_key] for key in self._valid_keys):
            return default_key
        overlaps = self._count_overlaps(detections)
        agreement = {key: _count_agreement(overlaps, numbering) for key, numbering in numberings.items()}
        best_key = max(self._valid_keys, key=agreement.__getitem__)
        if default_key is None:
            min_count = _MIN_OVERLAP_COUNT if self._convention == "pycocotools" else 0
            # Only a YOLO truth states the order of a model's classes.
            is_ordered = self._truth.format == "yolo" or _is_consistent(overlaps, numberings[best_key])
            if is_ordered and agreement[best_key] >= max(agreement[_TRUTH_IDS], min_count):
                return best_key
            if unknown_ids := [i for i in self._category_ids if i not in numberings[_TRUTH_IDS]]:
                raise self._build_unknown_id_error(unknown_ids[0])
            raise DataError(f"The class numbers do not match the truth's classes. {_NAME_HINT}")
        conflicting = Counter(
            {
                pair: count
                for pair, count in overlaps.items()
                if numberings[best_key][pair[0]] != numberings[default_key][pair[0]]
            }
        )
        vote_count = _count_agreement(conflicting, numberings[best_key])
        if 3 * vote_count <= 2 * conflicting.total():
            return default_key
        description = _describe_numbering(best_key)
        conflict = f"The detections match the objects only if `category_id` is numbered {description}."
        if self._convention == "pycocotools":
            notes.append(f"{conflict} It was read with the truth's ids, as pycocotools does. {_NAME_HINT}")
            return default_key
        if best_key == _TRUTH_IDS or vote_count >= _MIN_OVERLAP_COUNT:
            return best_key
        raise DataError(f"{conflict} Too few of them overlap objects ({vote_count}) to be sure. {_NAME_HINT}")

    def _count_overlaps(self, detections: Detections) -> Overlaps:
        """For each object that a high-scoring detection overlaps, count the best such detection."""
        truth = self._truth
        overlaps = Overlaps()
        sample = detections[np.argsort(-detections.score, kind="stable")[:_SAMPLE_SIZE]]
        for image in np.unique(sample.image).tolist():
            in_image, objects = sample[sample.image == image], truth.objects[truth.get_object_rows(image)]
            is_match = compute_iou(objects.boxes[:, None], in_image.boxes) >= 0.5
            is_matched = is_match.any(axis=1)
            positions = in_image.label[is_match.argmax(axis=1)[is_matched]] - len(truth.classes)
            category_ids = [self._category_ids[position] for position in positions.tolist()]
            overlaps.update(zip(category_ids, objects.label[is_matched].tolist(), strict=True))
        return overlaps

    def _build_unknown_id_error(self, category_id: Id) -> DataError:
        truth = self._truth
        if truth.category_ids:
            known_ids = format_truncated_list(
                repr(truth.category_ids[name]) for name in truth.classes if name in truth.category_ids
            )
            message = f"The truth has no class with the id {category_id!r}, only {known_ids}. {_NAME_HINT}"
        elif isinstance(category_id, str):
            message = format_unknown_name("class", category_id, truth.classes)
        else:
            message = f"The truth does not number its classes, so {category_id!r} could be any of them."
            message += f" {_NAME_HINT}"
        return UnknownIdError(message, category_id)


def _describe_numbering(key: str) -> str:
    return key if key in (_FROM_0, _FROM_1) else f"with {key}"


def _is_zero_based(truth: ImageSet) -> bool:
    return truth.format == "yolo" or 0 in truth.category_ids.values()


def _list_numberings(truth: ImageSet, category_ids: Sequence[Id]) -> dict[str, Numbering]:
    """Each numbering's labels for those of `category_ids` that it covers."""
    labels = {name: label for label, name in enumerate(truth.classes)}
    numbers = {i: int(float(i)) for i in category_ids if _CLASS_NUMBER.fullmatch(str(i))}  # 1, 1.0 or "1".
    truth_ids: Numbering = dict.fromkeys(truth.parent_category_ids.values(), UNSCORED)
    truth_ids |= {i: labels.get(name, UNSCORED) for name, i in truth.category_ids.items()}
    truth_ids |= {alias: truth_ids[i] for alias, i in truth.category_id_aliases.items() if i in truth_ids}
    for name in category_ids:
        is_name = isinstance(name, str) and not (truth.category_ids and name.isdecimal())
        if is_name and (match := match_class(str(name), truth.classes)):
            truth_ids.setdefault(name, labels[match])

    # The classes by their index in a model that was trained on the truth's dataset.
    numbered = {i: labels.get(name, UNSCORED) for name, i in truth.category_ids.items() if isinstance(i, int)}
    if truth.format == "yolo":
        by_index = numbered
    else:
        by_index = dict(enumerate([numbered[i] for i in sorted(numbered)] or labels.values()))
    is_unnamed = truth.format == "yolo" and all(name == str(i) for name, i in truth.category_ids.items())
    if is_unnamed:  # Without a list of names, only the classes that have objects are known.
        indices = {number - offset for number in numbers.values() for offset in (0, 1)} - {-1}
        by_index = dict.fromkeys(indices, UNSCORED) | by_index
        truth_ids |= by_index.items()

    coco_ids: Numbering = {}
    for index, (category_id, name) in enumerate(zip(_COCO_CATEGORY_IDS, CLASSES["coco"], strict=True)):
        if category_id in numbers.values() and (
            match := str(index) if is_unnamed else match_class(name, truth.classes)
        ):
            coco_ids[category_id] = labels.get(match, UNSCORED)
    numberings: dict[str, Numbering] = {
        _TRUTH_IDS: truth_ids,
        _FROM_0: dict(by_index.items()),
        _FROM_1: {index + 1: label for index, label in by_index.items()},
        _COCO_IDS: coco_ids,
    }
    return {
        key: {i: numbering[number] for i, number in numbers.items() if number in numbering}
        | {i: numbering[i] for i in category_ids if i in numbering}
        for key, numbering in numberings.items()
    }


def _count_agreement(overlaps: Overlaps, numbering: Numbering) -> int:
    return sum(overlaps[pair] for pair in numbering.items())


def _is_consistent(overlaps: Overlaps, numbering: Numbering) -> bool:
    """Whether no id overlaps another class's objects over four times as often as those of its own class.

    In a large sample, a few such objects are detector errors and do not count.
    """
    min_count = 1 if overlaps.total() < 5 * _MIN_OVERLAP_COUNT else _MIN_OVERLAP_COUNT
    return not any(
        count >= min_count and count > 4 * overlaps[category_id, numbering[category_id]]
        for (category_id, _), count in overlaps.items()
    )
