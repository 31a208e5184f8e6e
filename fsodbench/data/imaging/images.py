"""Reading image files as 8-bit RGB with their EXIF orientation applied."""

import os
import struct
import threading
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fsodbench.data.directories import list_files
from fsodbench.data.files import MAX_PIXELS, LimitError
from fsodbench.data.imaging.high_bit_depth import (
    TIFF_SIGNATURES,
    decode_high_bit_depth,
    decode_tiff_page,
    get_tiff_orientation,
    is_pillow_compatible,
)
from fsodbench.data.imaging.transparency import flatten_alpha
from fsodbench.data.names import IMAGE_SUFFIXES, get_suffix
from fsodbench.errors import DataError
from fsodbench.types import Floats, ImageInfo

if TYPE_CHECKING:
    from tifffile import TiffPage

# Pillow's default limit is below the size of aerial scenes. `_open_image` enforces `MAX_PIXELS`.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
# Codecs raise RuntimeError and zlib.error, and tifffile raises LookupError for corrupt tags.
_DECODE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    TypeError,
    EOFError,
    LookupError,
    RuntimeError,
    struct.error,
    zlib.error,
)
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_scene_lock = threading.Lock()


class Header(NamedTuple):
    """An image's oriented size, and the EXIF orientation (1 to 8) of its stored pixels."""

    width: int
    height: int
    orientation: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodedImage(ImageInfo):
    """An RGB image that is in memory instead of in a file, or a tile of one."""

    pixels: Image.Image = field(hash=False)


def load_image(info: ImageInfo) -> NDArray[np.uint8]:
    """`[H, W, 3]` RGB pixels of an image or tile. Consecutive tiles of one scene decode it once."""
    return np.array(load_pillow_image(info))


def load_pillow_image(info: ImageInfo) -> Image.Image:
    """The pixels of `load_image` as a Pillow image that the caller may change."""
    if isinstance(info, DecodedImage):
        return info.pixels.crop(info.window)
    if info.path is None:
        raise DataError(f"The image {info.name!r} was not found beside its annotations.")
    if info.window is None:
        return _decode_image(info.path)
    with _scene_lock:
        return _decode_scene(info.path, info.path.stat().st_mtime_ns).crop(info.window)


def load_thumbnail(path: Path, side_px: int) -> Image.Image:
    """The image with its long side at most `side_px`. JPEGs are decoded at a reduced resolution."""
    image = _decode_image(path, side_px)
    image.thumbnail((side_px, side_px))
    return image


def read_image_info(path: Path) -> ImageInfo:
    """The size of one image file, from its header. Its id is its name without the suffix."""
    path = Path(path)
    width, height, _ = read_header(path)
    return ImageInfo(path.stem, path.name, width, height, path)


def find_images(paths_or_directories: Iterable[Path | str] | Path | str) -> list[ImageInfo]:
    """Each given file and every image under each given directory, once, with unique names."""
    sources = (
        [paths_or_directories] if isinstance(paths_or_directories, Path | str) else list(paths_or_directories)
    )
    paths = [path for source in sources for path in list_image_paths(Path(source))]
    return list(disambiguate_names(read_image_info(path) for path in dict.fromkeys(paths)))


def list_image_paths(source: Path) -> list[Path]:
    """The absolute path of the file `source`, or of every image under the directory `source`."""
    if not source.exists():
        raise DataError(f"{source} does not exist.")
    files = (
        [file for file in list_files(source) if get_suffix(file) in IMAGE_SUFFIXES]
        if source.is_dir()
        else [source]
    )
    if not files:
        raise DataError(f"{source} contains no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100  (links keep their names)


def disambiguate_names(images: Iterable[ImageInfo]) -> tuple[ImageInfo, ...]:
    """`images`, with duplicate names and ids replaced by relative paths."""
    result = list(images)
    name_counts = Counter(image.name for image in result)
    id_counts = Counter(image.id for image in result)
    duplicate_indices = [
        index for index, image in enumerate(result) if name_counts[image.name] > 1 or id_counts[image.id] > 1
    ]
    directories = {path.parent for index in duplicate_indices if (path := result[index].path)}
    common_directory = Path(os.path.commonpath(directories)) if directories else Path()
    used_ids = set(id_counts)
    for index in duplicate_indices:
        image = result[index]
        relative_name = image.path.relative_to(common_directory).as_posix() if image.path else image.name
        if name_counts[image.name] > 1:
            image = replace(image, name=relative_name)
        if id_counts[image.id] > 1:
            image = replace(
                image, id=f"{relative_name}#{index}" if relative_name in used_ids else relative_name
            )
            used_ids.add(image.id)
        result[index] = image
    return tuple(result)


def read_header(path: Path, *, verify: bool = False) -> Header:
    """Size and orientation. With `verify`, a file without its format's end marker is fully decoded."""
    with _open_image(path) as (source, _):
        if isinstance(source, Image.Image):
            orientation = _get_exif_orientation(source)
            size = source.size
            # Pillow reports a TIFF's oriented size.
            is_transposed = orientation > 4 and source.format != "TIFF"
            if verify and not _has_end_marker(source):
                source.load()
        else:
            orientation = get_tiff_orientation(source)
            size = (source.imagewidth, source.imagelength)
            is_transposed = orientation > 4
            if verify:
                source.asarray()
    width, height = size[::-1] if is_transposed else size
    return Header(width, height, orientation)


def orient_boxes(boxes: Floats, header: Header) -> Floats:
    """Apply the EXIF orientation in `header` to `boxes`, which are in stored-pixel coordinates."""
    oriented = boxes[:, [1, 0, 3, 2]] if header.orientation > 4 else boxes.copy()
    if header.orientation in (2, 3, 6, 7):
        oriented[:, [0, 2]] = header.width - oriented[:, [2, 0]]
    if header.orientation in (3, 4, 7, 8):
        oriented[:, [1, 3]] = header.height - oriented[:, [3, 1]]
    return oriented


@contextmanager
def _open_image(path: Path) -> Iterator[tuple["ImageFile.ImageFile | TiffPage", IO[bytes]]]:
    """The undecoded image and its file. A TIFF that Pillow would truncate or reject is opened by tifffile."""
    try:
        with Path(path).open("rb") as file:
            if file.read(4) in TIFF_SIGNATURES:
                from tifffile import TiffFile

                with TiffFile(file, offset=0) as tiff:
                    if not is_pillow_compatible(page := tiff.pages.first):
                        if page.imagewidth * page.imagelength > MAX_PIXELS or page.size > 4 * MAX_PIXELS:
                            raise Image.DecompressionBombError
                        yield page, file
                        return
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image, file
    except Image.DecompressionBombError:
        raise LimitError(
            f"{path} has more than the limit of {MAX_PIXELS:,} pixels; split it into tiles."
        ) from None
    except UnidentifiedImageError:
        raise DataError(f"{path} is not an image in one of the formats {', '.join(_FORMATS)}.") from None
    except _DECODE_ERRORS as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _get_exif_orientation(image: Image.Image) -> int:
    if image.format != "TIFF" and "exif" not in image.info:
        return 1
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Viewers ignore corrupt EXIF data.
        return 1
    return value if value in _TRANSPOSITIONS else 1


def _has_end_marker(image: Image.Image) -> bool:
    end_marker = _END_MARKERS.get(image.format or "")
    file = getattr(image, "fp", None)
    if end_marker is None or file is None:
        return False
    file.seek(-len(end_marker), os.SEEK_END)
    return bool(file.read() == end_marker)


@lru_cache(maxsize=1)
def _decode_scene(path: Path, modified_ns: int) -> Image.Image:
    return _decode_image(path)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return flatten_alpha(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_image(path: Path, side_px: int | None = None) -> Image.Image:
    with _open_image(path) as (source, file):
        if isinstance(source, Image.Image):
            # Pillow applies a TIFF's orientation in `load`.
            orientation = 1 if source.format == "TIFF" else _get_exif_orientation(source)
            if side_px:
                scale = side_px / max(source.size)
                source.draft(None, (max(1, int(source.width * scale)), max(1, int(source.height * scale))))
            image = decode_high_bit_depth(source, file) or source
            image.load()
        else:
            orientation = get_tiff_orientation(source)
            image = decode_tiff_page(source)
        image = convert_to_rgb(image)
        return image.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else image
