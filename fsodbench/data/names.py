"""Normalising and matching class names and file names."""

import re
import unicodedata
from collections.abc import Sequence

from fsodbench.errors import DataError, format_unknown_name

IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jfif", "png", "bmp", "tif", "tiff", "webp", "gif", "pgm", "ppm", "avif"}
)

# VOC's and Darknet's names for COCO's classes, and the spellings of converted copies of DIOR.
_SYNONYMS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "golfcourse": "golffield",
}


def normalise_name(text: str) -> str:
    """Return `text` in Unicode NFC form, without surrounding whitespace."""
    return unicodedata.normalize("NFC", text.strip())


def fold_case(text: str) -> str:
    """Return `text` normalised as by `normalise_name`, then case-folded."""
    return normalise_name(text).casefold()


def strip_separators(name: str) -> str:
    """Return `name` case-folded and without whitespace, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", fold_case(name))


def _resolve_synonym(name: str) -> str:
    key = strip_separators(name)
    return _SYNONYMS.get(key, key)


def match_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the entry of `classes` that equals `name` under the strictest matching key, or None."""
    for get_key in (str, normalise_name, fold_case, strip_separators, _resolve_synonym):
        matches = [candidate for candidate in classes if get_key(candidate) == get_key(name)]
        if len(matches) > 1:
            raise DataError(
                f"Class {name!r} matches both {matches[0]!r} and {matches[1]!r}; use the exact name."
            )
        if matches:
            return matches[0]
    return None


def find_class(name: str, classes: Sequence[str]) -> str:
    """As `match_class`, but raise `DataError` if no class matches."""
    match = match_class(name, classes)
    if match is None:
        raise DataError(format_unknown_name("class", name, classes))
    return match


def get_base_name(path: str) -> str:
    """Return the last component of a POSIX or Windows path."""
    return path.replace("\\", "/").rpartition("/")[2]


def get_suffix(path: str) -> str:
    """Return the suffix of `path` in lower case, without the dot."""
    return path.rpartition(".")[2].lower()


def get_image_stem(name: str) -> str:
    """Return `name` without its image suffix. Other suffixes are kept: `frame.0001` is a stem."""
    return name.rpartition(".")[0] if "." in name and get_suffix(name) in IMAGE_SUFFIXES else name
