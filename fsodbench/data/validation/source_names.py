"""Parsing the source image's name from Roboflow exports and from the tiles of common tiling tools."""

import re

from fsodbench.data.names import IMAGE_SUFFIXES, fold_case, get_base_name, get_image_stem
from fsodbench.types import ImageInfo

_DEVKIT_TILE = re.compile(r"(.+?)__[\d.-]+__\d+___\d+")  # DOTA's `<scene>__<scale>__<left>___<top>`
_CORNER_TILE = re.compile(r"(.+)_(\d+)_(\d+)_(\d+)_(\d+)")  # SAHI's x1, y1, x2, y2; iSAID's y1, y2, x1, x2
_ROBOFLOW_EXPORT = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]+")  # `IMG_0.jpg` becomes `IMG_0_jpg.rf.<hash>.jpg`.
# Each further upload and export appends these suffixes again.
_EXPORT_SUFFIXES = re.compile(
    rf"(?:[._-](?:rf[._-][0-9a-z]+|{'|'.join(sorted(IMAGE_SUFFIXES))}))+$", re.IGNORECASE
)


def get_stem(image: ImageInfo) -> str:
    return get_image_stem(get_base_name(image.name))


def parse_roboflow_prefix(image: ImageInfo) -> str | None:
    """Return `IMG_0_jpg` for `IMG_0_jpg.rf.<hash>.jpg`, and None for any other name."""
    match = _ROBOFLOW_EXPORT.fullmatch(get_stem(image))
    return match[1] if match else None


def parse_source_stem(image: ImageInfo) -> str:
    """Return the stem without Roboflow's suffixes."""
    stem = get_stem(image)
    return _EXPORT_SUFFIXES.sub("", stem) if ".rf." in stem else stem


def make_source_key(image: ImageInfo) -> str:
    """Return a key that is equal for an image and its exports, in which Roboflow replaces punctuation."""
    return re.sub(r"[\W_]+", "-", fold_case(parse_source_stem(image))).strip("-")


def parse_scene_name(image: ImageInfo) -> str | None:
    """Return the source scene of a tile file. None for a window, whose file is the scene itself."""
    if image.window:
        return None
    if match := _DEVKIT_TILE.fullmatch(stem := parse_source_stem(image)):
        return match[1]
    if match := _CORNER_TILE.fullmatch(stem):
        first, second, third, fourth = map(int, match.groups()[1:])
        if (image.width, image.height) in (
            (third - first, fourth - second),
            (fourth - third, second - first),
        ):
            return match[1]
    return None
