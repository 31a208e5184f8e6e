"""Drawing labelled boxes on images: predictions, and a dataset's contact sheet."""

import colorsys
import io
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fsodbench.data.export.writers import check_output, group_by_image, group_drawings
from fsodbench.data.files import write_file
from fsodbench.data.imaging.images import load_pillow_image, load_thumbnail
from fsodbench.data.imaging.video import VideoFrame, encode_video
from fsodbench.data.output_manifest import record_outputs
from fsodbench.errors import DataError
from fsodbench.types import Detections, Floats, ImageSet, Ints

MAX_SIDE_PX = 8192  # Larger scenes are downscaled, so that a viewer can open them.
_SHEET_MARKER = b"fsodbench contact sheet"


def get_class_colour(label: int) -> tuple[int, int, int]:
    """A bright colour. Golden-angle hue steps keep consecutive labels distinct."""
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.75, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(canvas: Image.Image, boxes: Floats, labels: Ints, captions: Sequence[str]) -> None:
    """Draw on `canvas`, with the first box on top. An empty caption is omitted."""
    draw = ImageDraw.Draw(canvas)
    text_px = min(max(max(canvas.size) // 55, 10), 22)
    font = _load_font(text_px)
    corners = np.sort(boxes.reshape(-1, 2, 2), axis=1).clip(0, np.subtract(canvas.size, 1)).reshape(-1, 4)
    rows = list(zip(corners.tolist(), labels.tolist(), captions, strict=True))[::-1]
    for box, label, _ in rows:
        draw.rectangle(box, outline=get_class_colour(label), width=max(1, text_px // 7))
    for box, label, caption in rows:
        if text := " ".join(caption.split())[:60]:
            width = font.getlength(text) + 2
            x, y = max(0, min(box[0], canvas.width - width)), max(0, box[1] - text_px - 2)
            draw.rectangle((x, y, x + width, y + text_px + 1), fill=get_class_colour(label))
            draw.text((x + 1, y), text, fill="black", font=font)


def draw_predictions(
    images: ImageSet, detections: Detections, directory: Path, *, overwrite: bool = False
) -> list[Path]:
    """Write each image as a JPEG and each video as an MP4, with the detections' names and scores.

    No input is ever replaced.
    """
    directory = Path(directory)
    check_output(directory, "jpeg", images.images, overwrite=overwrite)
    detections_by_image = group_by_image(images, detections)

    def draw_detections(index: int, canvas: Image.Image) -> None:
        rows = detections_by_image[index]
        captions = [
            f"{images.classes[label]} {score:.2f}"
            for label, score in zip(rows.label, rows.score, strict=True)
        ]
        draw_boxes(canvas, rows.boxes * canvas.width / images.images[index].width, rows.label, captions)

    def encode_drawing(indices: list[int]) -> bytes:
        if frames := [image for index in indices if isinstance(image := images.images[index], VideoFrame)]:
            return encode_video(frames, lambda position, canvas: draw_detections(indices[position], canvas))
        canvas = load_pillow_image(images.images[indices[0]])
        canvas.thumbnail((MAX_SIDE_PX, MAX_SIDE_PX))
        draw_detections(indices[0], canvas)
        return _encode_image(canvas, "JPEG")

    drawings = group_drawings(images.images)
    with record_outputs(directory) as write_output:
        for name, indices in drawings.items():
            write_output(name, encode_drawing(indices))
    return [directory / name for name in drawings]


def write_contact_sheet(images: ImageSet, path: Path, *, count: int = 24, cell_px: int = 384) -> None:
    """Up to `count` images with their boxes: one per class, rarest first, then evenly spaced."""
    format = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}.get(path.suffix.lower())
    if format is None:
        raise DataError(f"The contact sheet's name must end in .jpg or .png, got {path}.")
    if path.exists() and not (path.is_file() and path.read_bytes().endswith(_SHEET_MARKER)):
        raise DataError(f"{path} exists and is not an earlier contact sheet; choose another name.")
    indices = _select_example_images(images, count)
    column_count = min(len(indices), 6)
    row_px = cell_px + 20
    sheet = Image.new(
        "RGB", (column_count * (cell_px + 4), -(-len(indices) // column_count) * row_px), "white"
    )
    for position, index in enumerate(indices):
        image = images.images[index]
        objects = images.objects[images.get_object_rows(index)]
        assert image.path is not None
        left, top = position % column_count * (cell_px + 4), position // column_count * row_px
        ImageDraw.Draw(sheet).text(
            (left, top + 2), " ".join(image.name.split())[-48:], "black", _load_font(12)
        )
        try:
            canvas = load_thumbnail(image.path, cell_px)
        except DataError:  # The cell stays blank; `check_dataset` reports corrupt images.
            continue
        first_rows = np.unique(objects.label, return_index=True)[1]  # One caption per class limits occlusion.
        captions = [
            images.classes[label] if row in first_rows else "" for row, label in enumerate(objects.label)
        ]
        draw_boxes(canvas, objects.boxes * canvas.width / image.width, objects.label, captions)
        sheet.paste(canvas, (left, top + 18))
    write_file(path, _encode_image(sheet, format) + _SHEET_MARKER)


def _select_example_images(images: ImageSet, count: int) -> list[int]:
    objects = images.objects
    labels, first_rows, counts = np.unique(objects.label, return_index=True, return_counts=True)
    evenly_spaced = np.linspace(0, len(images.images) - 1, count).astype(int)
    return list(
        dict.fromkeys([*objects.image[first_rows[np.lexsort((labels, counts))]].tolist(), *evenly_spaced])
    )[:count]


@cache
def _load_font(size_px: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's DejaVu, which unlike Pillow's default font has accents, Greek and Cyrillic."""
    package = find_spec("matplotlib")
    assert package is not None and package.origin is not None
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size_px)


def _encode_image(canvas: Image.Image, format: str) -> bytes:
    content = io.BytesIO()
    canvas.save(content, format, quality=92, subsampling=0)
    return content.getvalue()
