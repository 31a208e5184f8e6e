"""Published shot lists, resolved to objects of the training images.

The layouts are those of FSRW, TFA and MMFewShot (a list of images or a COCO file for each class), Meta-DETR
(one COCO file), FSOD-VFM (boxes by class) and `write_shots`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from fsodbench.data.boxes import compute_areas, compute_iou
from fsodbench.data.directories import list_files, parse_shot_count
from fsodbench.data.files import format_truncated_list, read_json, read_lines
from fsodbench.data.formats.coco import read_coco
from fsodbench.data.names import find_class, fold_case, get_base_name, get_image_stem, match_class
from fsodbench.data.sampling.shots import read_shots, shuffle_rows
from fsodbench.errors import DataError
from fsodbench.types import ImageSet, Ints

_CLASS_FILE_PATTERN = re.compile(r"(?:full_)?box_\d+shot_(.+)_train(?:val)?")
_SHOTS_PATTERN = re.compile(r"(\d+)[-_]?shots?|(?:shots?|\bk)[-_]?(\d+)")
_SEED_PATTERN = re.compile(r"seed[-_]?(\d+)")
_SAME_BOX_IOU = 0.5  # Lists converted from VOC shift their boxes by a pixel.

ListEntry = tuple[str, tuple[float, ...] | None]  # An image's name, and an `xyxy` box if the list has boxes.


class _Example(msgspec.Struct):
    image: str
    bbox: tuple[float, float, float, float]


def import_shots(
    images: ImageSet, path: Path, classes: Sequence[str], shots: int, seed: int, *, allow_fewer: bool = False
) -> Ints:
    """Rows of `images.objects`: `shots` listed objects of each class, grouped by class.

    `path` is a list file or a directory of them. If it has lists for several seeds, `seed` selects one; lists
    whose path names no seed are seed 0. If a list has more than `shots` objects, as a list of images may,
    `seed` samples from them, with difficult objects last. With `allow_fewer`, a shorter list is used whole.
    """
    path = Path(path)
    names = [find_class(name, images.classes) for name in classes]
    lists_by_source: defaultdict[Path, dict[str, list[ListEntry]]] = defaultdict(dict)
    for file in _find_list_files(path, shots, seed):
        listed = _read_list_file(file, images)
        is_multiclass = not _CLASS_FILE_PATTERN.fullmatch(file.stem) and not match_class(
            file.stem, images.classes
        )
        lists_by_source[file if is_multiclass else file.parent] |= listed
    complete_sources = [source for source, listed in lists_by_source.items() if set(names) <= set(listed)]
    if any(
        lists_by_source[source][name] != lists_by_source[complete_sources[0]][name]
        for source in complete_sources
        for name in names
    ):
        raise DataError(
            f"{path} contains different {shots}-shot lists; "
            f"name one of {format_truncated_list(complete_sources)}."
        )
    if not complete_sources:
        missing_classes = min(
            ([name for name in names if name not in listed] for listed in lists_by_source.values()), key=len
        )
        raise DataError(
            f"{path} has no {shots}-shot list for {format_truncated_list(map(repr, missing_classes))}."
        )

    source = complete_sources[0]
    index_by_name = {image.name: index for index, image in enumerate(images.images)}
    index_by_normalised_name = {_normalise_image_name(name): index for name, index in index_by_name.items()}
    image_indices = {
        image: index_by_name.get(image, index_by_normalised_name.get(_normalise_image_name(image), -1))
        for name in names
        for image, _ in lists_by_source[source][name]
    }
    if missing_images := [get_base_name(image) for image, index in image_indices.items() if index < 0]:
        raise DataError(
            f"{source} names {len(missing_images)} images that are not among the training images: "
            f"{format_truncated_list(missing_images)}. "
            "Use the dataset and training split that the list was made for."
        )
    sampled = [np.zeros(0, np.int64)]
    for name in names:
        rows = shuffle_rows(
            images,
            _match_listed_objects(images, name, lists_by_source[source][name], image_indices, source),
            name,
            seed,
        )
        rows = rows[np.argsort(images.objects.difficult[rows], kind="stable")]
        if len(rows) < (1 if allow_fewer else shots):
            raise DataError(
                f"{source} lists {len(rows)} usable objects of {name!r} but {shots} shots were requested; "
                "lower `shots`, set `dataset.allow_fewer_shots` or sample the shots by seed."
            )
        sampled.append(rows[:shots])
    return np.concatenate(sampled)


def _find_list_files(path: Path, shots: int, seed: int) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise DataError(f"The shot list directory {path} does not exist.")
    by_seed: defaultdict[int | None, list[Path]] = defaultdict(list)
    other_shots = set()
    all_files = list(map(Path, list_files(path)))
    counted_directories = {file.parent for file in all_files if parse_shot_count(file.stem)}
    for file in all_files:
        relative = os.path.relpath(file, path).lower()
        counts = [int(before or after) for before, after in _SHOTS_PATTERN.findall(relative)]
        if file.suffix.lower() != ".json" and not _CLASS_FILE_PATTERN.fullmatch(file.stem):
            continue
        if not counts and file.parent in counted_directories:  # Such as `test.json` beside `1_shot.json`.
            continue
        if counts and counts[-1] != shots:
            other_shots.add(counts[-1])
            continue
        seeds = _SEED_PATTERN.findall(relative)
        by_seed[int(seeds[-1]) if seeds else None].append(file)
    if not by_seed:
        hint = (
            f"; it has lists for {format_truncated_list(sorted(other_shots), 10)} shots"
            if other_shots
            else ""
        )
        raise DataError(f"{path} has no {shots}-shot lists{hint}.")
    if len(by_seed) == 1:
        return next(iter(by_seed.values()))
    if files := by_seed.get(seed) or (seed == 0 and by_seed.get(None)):
        return files
    seeds = sorted({number or 0 for number in by_seed})
    raise DataError(
        f"{path} has no {shots}-shot lists for seed {seed}; its seeds are {format_truncated_list(seeds, 30)}."
    )


def _read_list_file(file: Path, images: ImageSet) -> dict[str, list[ListEntry]]:
    """One file's entries, keyed by the dataset's class names."""
    match = _CLASS_FILE_PATTERN.fullmatch(file.stem)
    file_class = match_class(match[1] if match else file.stem, images.classes)
    listed: dict[str, list[ListEntry]] = {}
    if match and file_class is None:
        return {}
    if file.suffix.lower() != ".json":
        if file_class is None:
            raise DataError(f"{file} does not name its class, as box_10shot_bird_train.txt does.")
        return {file_class: [(line, None) for _, line in read_lines(file)]}
    keys = read_json(file, dict[str, msgspec.Raw])
    if b'"format_version"' in bytes(keys.get("info", b"")):
        listed = _group_by_class(images.with_objects(read_shots(images, file)))
    elif "images" in keys:
        listed = _group_by_class(read_coco(file).content)
    else:
        for name, examples in read_json(file, dict[str, list[_Example]]).items():
            listed[name] = [
                (example.image, (*example.bbox[:2], *np.add(example.bbox[:2], example.bbox[2:])))
                for example in examples
            ]
    by_dataset_name = {match_class(name, images.classes): entries for name, entries in listed.items()}
    return {name: entries for name, entries in by_dataset_name.items() if name and file_class in (None, name)}


def _group_by_class(content: ImageSet) -> dict[str, list[ListEntry]]:
    names = [image.name for image in content.images]
    if len(set(names)) < len({image.id for image in content.images}):  # Placeholders; COCO's ids are names.
        names = [str(image.id) for image in content.images]
    listed: defaultdict[str, list[ListEntry]] = defaultdict(list)
    objects = content.objects[~content.objects.crowd]  # Crowds are ignore regions.
    for image, label, box in zip(objects.image, objects.label, objects.boxes.tolist(), strict=True):
        listed[content.classes[label]].append((names[image], tuple(box)))
    return listed


def _normalise_image_name(name: str) -> str:
    """A name that matches across lists. COCO 2014 and 2017 use the same image numbers."""
    return re.sub(r"^coco_[a-z]+2014_", "", fold_case(get_image_stem(get_base_name(name)))).lstrip("0")


def _match_listed_objects(
    images: ImageSet, name: str, listed: list[ListEntry], image_indices: dict[str, int], source: Path
) -> Ints:
    objects = images.objects
    matched_rows = []
    for image, box in listed:
        rows = images.get_object_rows(image_indices[image])
        rows = rows[objects.label[rows] == images.classes.index(name)]
        if box is not None:
            overlaps = compute_iou(objects.boxes[rows], np.array(box))
            if not (overlaps > _SAME_BOX_IOU).any():
                raise DataError(
                    f"{source} has a {name!r} in {get_base_name(image)} where the dataset has none."
                )
            rows = rows[[overlaps.argmax()]]
        matched_rows += rows[~objects.crowd[rows] & (compute_areas(objects.boxes[rows]) > 0)].tolist()
    return np.array(matched_rows, np.int64)
