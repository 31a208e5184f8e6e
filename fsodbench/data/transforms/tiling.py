"""Splitting large scenes into overlapping tiles, and merging the tiles' detections."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fsodbench.data.boxes import compute_areas
from fsodbench.data.names import get_image_stem
from fsodbench.data.transforms.merging import merge_scene
from fsodbench.errors import StudyError
from fsodbench.types import Bools, Detections, ImageInfo, ImageSet, Ints, Objects

MIN_SIZE_PX = 32
MAX_OVERLAP = 0.9


@dataclass(frozen=True, eq=False)
class Tiling:
    """Tiles, ordered by scene, and their mapping to the source images and objects."""

    source: ImageSet
    tiles: ImageSet
    source_rows: Ints  # For each tile object, its row in `source.objects`.
    source_images: Ints  # For each tile, its index in `source.images`.
    windows: Ints  # [T, 4] each tile's window in its scene

    def find_largest_fragments(self, rows: Ints) -> Ints:
        """For each of `rows` of `source.objects`, the row of its largest fragment in `tiles.objects`."""
        largest_first = np.argsort(-compute_areas(self.tiles.objects.boxes), kind="stable")
        sources, first = np.unique(self.source_rows[largest_first], return_index=True)
        return largest_first[first][np.searchsorted(sources, rows)]

    def merge_detections(self, detections: Detections) -> Detections:
        """Convert detections on `tiles` to detections on `source`, without duplicates.

        A box truncated by a tile's border is dropped if another tile extends past that border. Fragments of
        an object that no tile contains are joined. Boxes of one tile never suppress each other.
        """
        translated = replace(
            detections, boxes=detections.boxes + np.tile(self.windows[detections.image, :2], 2)
        )
        translated = translated[np.argsort(translated.image, kind="stable")]
        first_tiles = np.searchsorted(self.source_images, np.arange(len(self.source.images) + 1))
        starts = np.searchsorted(translated.image, first_tiles)
        parts = [translated[:0]]
        for scene in np.flatnonzero(np.diff(starts)).tolist():
            part = translated[starts[scene] : starts[scene + 1]]
            windows = self.windows[first_tiles[scene] : first_tiles[scene + 1]]
            if len(windows) > 1:
                part = merge_scene(replace(part, image=part.image - first_tiles[scene]), windows)
            parts.append(replace(part, image=np.full(len(part), scene)))
        return Detections.concatenate(parts)


@dataclass(frozen=True)
class TileConfig:
    size_px: int
    overlap: float

    def tile_images(self, images: ImageSet) -> Tiling:
        return tile_images(images, self.size_px, self.overlap)


def detect_with_tiling(
    detect: Callable[[Sequence[ImageInfo]], Detections], scenes: ImageSet, tiles: TileConfig | None
) -> Detections:
    """Run `detect` on `scenes` or, with `tiles`, on their tiles. Boxes are in scene pixels."""
    if tiles is None:
        return detect(scenes.images)
    tiling = tiles.tile_images(scenes.with_objects(slice(0)))
    return tiling.merge_detections(detect(tiling.tiles.images))


def tile_images(images: ImageSet, size_px: int, overlap: float) -> Tiling:
    """Square tiles that overlap by `overlap` of their side; the last in a row is aligned to the border.

    Objects are clipped to each tile. A fragment with under half of its object's area is flagged `crowd`,
    so that training ignores it. An image no larger than a tile is not split.
    """
    if size_px < MIN_SIZE_PX:
        raise StudyError(f"`tile_px` must be at least {MIN_SIZE_PX}, got {size_px}.")
    if not 0 <= overlap <= MAX_OVERLAP:
        raise StudyError(f"`tile_overlap` must be from 0 to {MAX_OVERLAP}, got {overlap}.")
    stride = round(size_px * (1 - overlap))
    tiles: list[ImageInfo] = []
    scenes = []
    windows = []
    rows = [np.zeros(0, np.int64)]
    fragments = [images.objects[:0]]
    for scene, image in enumerate(images.images):
        object_rows = images.get_object_rows(scene)
        objects = images.objects[object_rows]
        fits_in_tile = max(image.width, image.height) <= size_px
        for top in _list_tile_offsets(image.height, size_px, stride):
            for left in _list_tile_offsets(image.width, size_px, stride):
                window = (left, top, min(left + size_px, image.width), min(top + size_px, image.height))
                inside, clipped = (
                    (np.ones(len(object_rows), bool), objects)
                    if fits_in_tile
                    else _clip_objects(objects, window)
                )
                rows.append(object_rows[inside])
                fragments.append(replace(clipped, image=np.full(len(clipped), len(tiles))))
                tiles.append(image if fits_in_tile else _make_tile_info(image, window))
                scenes.append(scene)
                windows.append(window)
    return Tiling(
        images,
        replace(images, images=tuple(tiles), objects=Objects.concatenate(fragments)),
        np.concatenate(rows),
        np.array(scenes, np.int64),
        np.array(windows, np.int64).reshape(-1, 4),
    )


def _list_tile_offsets(length: int, size: int, stride: int) -> list[int]:
    return [*range(0, length - size, stride), max(length - size, 0)]


def _make_tile_info(image: ImageInfo, window: tuple[int, int, int, int]) -> ImageInfo:
    left, top, right, bottom = window
    x, y = image.window[:2] if image.window else (0, 0)
    stem = get_image_stem(image.name)
    suffix = f"__1__{left}___{top}"  # As DOTA's devkit names its tiles.
    name = f"{stem}{suffix}{image.name[len(stem) :]}"
    file_window = (x + left, y + top, x + right, y + bottom)
    return replace(
        image,
        id=f"{image.id}{suffix}",
        name=name,
        width=right - left,
        height=bottom - top,
        window=file_window,
    )


def _clip_objects(objects: Objects, window: tuple[int, int, int, int]) -> tuple[Bools, Objects]:
    boxes = objects.boxes.clip(window[:2] * 2, window[2:] * 2) - window[:2] * 2
    inside = compute_areas(boxes) > 0
    overlapping = objects[inside]
    boxes = boxes[inside]
    area_fraction = compute_areas(boxes) / compute_areas(overlapping.boxes)
    return inside, replace(
        overlapping,
        boxes=boxes,
        crowd=overlapping.crowd | (area_fraction < 0.5),
        area_px=overlapping.area_px * area_fraction,
    )
