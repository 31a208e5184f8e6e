"""Content digests of images and image sets, which invalidate stored results when data changes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fsodbench.data.files import write_file
from fsodbench.errors import DataError
from fsodbench.store import compute_checksum, get_home_directory, make_key
from fsodbench.types import ImageInfo, ImageSet


def get_file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{path.name}/{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}"


def get_image_path(image: ImageInfo) -> Path:
    if image.path is None:
        raise DataError(f"The image {image.name} has labels but no file.")
    return image.path


def compute_file_digest(path: Path) -> str:
    return _compute_cached_checksum(path, get_file_stamp(path))


@lru_cache(maxsize=2**18)
def _compute_cached_checksum(path: Path, stamp: str) -> str:
    return compute_checksum(path)


def compute_file_digests(images: Iterable[ImageInfo]) -> dict[Path, str]:
    """The digest of each image's file, cached on disk by name, size, mtime and ctime."""
    stamps_by_directory: dict[Path, dict[Path, str]] = defaultdict(dict)
    for path in map(get_image_path, images):
        stamps_by_directory[path.parent][path] = get_file_stamp(path)
    digests: dict[Path, str] = {}
    for directory, stamps in stamps_by_directory.items():
        cache_path = get_home_directory() / "digests" / f"{make_key(str(directory.absolute()))}.json"
        cached = {}
        with suppress(OSError, ValueError, TypeError):
            cached = dict(json.loads(cache_path.read_bytes()))
        if uncached := [path for path, stamp in stamps.items() if stamp not in cached]:
            with ThreadPoolExecutor() as pool:
                cached |= dict(
                    zip(
                        (stamps[path] for path in uncached), pool.map(compute_checksum, uncached), strict=True
                    )
                )
            with suppress(OSError):  # Planning must work on a read-only store.
                write_file(cache_path, json.dumps(cached).encode())
        digests |= {path: cached[stamp] for path, stamp in stamps.items()}
    return digests


def compute_image_set_digest(images: ImageSet, digests: Mapping[Path, str]) -> str:
    """A digest of file contents, order, class names and labels. It excludes file paths."""
    image_digests = [(digests[get_image_path(image)], image.window) for image in images.images]
    objects = images.objects
    # Results directories store this digest, so these names are fixed.
    columns = {
        "image": objects.image,
        "label": objects.label,
        "boxes": objects.boxes,
        "difficult": objects.difficult,
        "crowd": objects.crowd,
        "area_px": objects.area_px,
    }
    digest = make_key(images.classes, image_digests, columns)
    return make_key(digest, "partly labelled") if images.is_partly_labelled else digest
