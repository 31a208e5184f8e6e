"""YOLO label rows: `class x y width height`, a polygon or a pose, normalised by the image's size."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from fsodbench.data.directories import get_directory
from fsodbench.data.formats.rows import Parser, Row, compute_extent, parse_lines, parse_numbers
from fsodbench.data.formats.yolo_keypoints import detect_pose_labels, is_pose_row
from fsodbench.data.formats.yolo_settings import Settings
from fsodbench.data.names import fold_case
from fsodbench.types import Problem

LINE_PATTERN = re.compile(r"\d+(\.0*)?(\s+[-+\d.,eE]+){4,}$")


def build_parser(
    label_files: Sequence[str], settings_by_directory: Mapping[str, Settings]
) -> tuple[Parser, list[Problem]]:
    """Return a parser that applies each directory's settings, and a problem for inferred pose rows."""
    files_by_settings = defaultdict(list)
    for file in label_files:
        files_by_settings[settings_by_directory[get_directory(file)]].append(file)
    row_parsers = {}
    problems = []
    for settings, files in files_by_settings.items():
        is_inferred_pose = not settings.keypoints and detect_pose_labels(files)
        if is_inferred_pose:
            message = "Rows are read as a box and keypoints, not as polygons; `kpt_shape` is not declared."
            problems.append(Problem(get_directory(files[0]), None, message))
        names = _get_class_names(settings)
        row_parsers[settings] = partial(_parse_row, names, settings.keypoints or is_inferred_pose)
    category_ids, aliases = _collect_category_ids(files_by_settings)
    parser = Parser(
        lambda file: parse_lines(file, row_parsers[settings_by_directory[get_directory(file)]]),
        category_ids,
        fractional=True,
        category_id_aliases=aliases,
    )
    return parser, problems


def _get_class_names(settings: Settings) -> dict[int, str] | None:
    """Return names by class number, defaulting to the numbers. None if the class count is unknown too."""
    if settings.class_count is None:
        return settings.names
    return {number: str(number) for number in range(settings.class_count)}


def _collect_category_ids(
    all_settings: Iterable[Settings],
) -> tuple[dict[str, str | int], dict[str | int, str | int]]:
    """Return each name's first unused class number, and the aliases of names that are listed twice."""
    ids: dict[str, str | int] = {}
    aliases: dict[str | int, str | int] = {}
    for settings in all_settings:
        earlier_names = set(map(fold_case, ids))
        earlier_ids = {*ids.values(), *aliases}
        for number, name in sorted((_get_class_names(settings) or {}).items()):
            is_unused = number not in earlier_ids and fold_case(name) not in earlier_names
            if is_unused and ids.setdefault(name, number) != number:
                aliases[number] = ids[name]
    return ids, aliases


def _parse_row(names: Mapping[int, str] | None, has_keypoints: bool, line: str) -> Row:
    number, *values = parse_numbers(line.split())
    if not number.is_integer() or number < 0:
        raise ValueError("the first field must be a class number")
    name = str(int(number)) if names is None else names.get(int(number))
    if name is None:
        raise ValueError(f"class {int(number)} has no name")
    if len(values) > 4 and (has_keypoints or is_pose_row(values)):
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise ValueError("expected a class and four numbers, or a class and the points of a polygon")
    if max(values) > 2:
        raise ValueError("coordinates must be normalised to the range 0 to 1, not pixels")
    if len(values) > 4:
        return name, compute_extent(values), False
    x, y, width, height = values
    return name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), False
