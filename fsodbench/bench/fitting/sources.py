"""The inputs of `Detector.predict`: files, directories, videos, Pillow images, arrays and tensors."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fsodbench.data.imaging.arrays import convert_array, convert_pillow_image
from fsodbench.data.imaging.images import DecodedImage, disambiguate_names, list_image_paths, read_image_info
from fsodbench.data.imaging.video import VIDEO_SUFFIXES, VideoFrame, iterate_frame_pixels, list_frames
from fsodbench.data.names import get_suffix
from fsodbench.errors import UserError
from fsodbench.types import ImageInfo

Source = str | os.PathLike[str] | Image.Image | NDArray[Any] | Tensor | ImageInfo
_MAX_CHUNK_PIXELS = 2**26  # Of decoded video frames that are held at once.


def list_images(sources: Source | Iterable[Source], frame_stride: int = 1) -> list[ImageInfo]:
    """Every image and video frame of `sources`, in order, with unique names. A file is listed once."""
    if frame_stride < 1:
        raise UserError(f"`frame_stride` must be at least 1, got {frame_stride}.")
    is_single = isinstance(sources, str | np.ndarray | Tensor) or not isinstance(sources, Iterable)
    images: list[ImageInfo] = []
    video_paths: dict[Path, str] = {}
    for source in cast(Iterable[Source], [sources] if is_single else sources):
        if isinstance(source, ImageInfo):
            images.append(source)
        elif not isinstance(source, str | os.PathLike):
            for pixels in _convert_source(source):
                stem = f"image_{len(images):06}"
                images.append(DecodedImage(stem, f"{stem}.png", *pixels.size, pixels=pixels))
        elif not (get_suffix(str(source)) in VIDEO_SUFFIXES and Path(source).is_file()):
            images += map(read_image_info, list_image_paths(Path(source)))
        elif (path := Path(source).absolute()) not in video_paths:
            video_paths[path] = path.stem
            copy_number = Counter(video_paths.values())[path.stem]
            images += list_frames(path, path.stem + f"-{copy_number}" * (copy_number > 1), frame_stride)
    return list(disambiguate_names(dict.fromkeys(images)))


def _convert_source(source: object) -> list[Image.Image]:
    if isinstance(source, Image.Image):
        return [convert_pillow_image(source)]
    if isinstance(source, np.ndarray):
        return convert_array(source, prefers_channels_first=False)
    if isinstance(source, Tensor):
        tensor = source.float() if source.is_floating_point() else source  # NumPy has no bfloat16.
        return convert_array(tensor.numpy(force=True), prefers_channels_first=True)
    raise UserError(
        "`images` takes paths, Pillow images, NumPy arrays, tensors, or an iterable of those; got "
        f"{type(source).__name__}."
    )


def iterate_chunks(images: Sequence[ImageInfo]) -> Iterator[list[ImageInfo]]:
    """Consecutive parts of `images` that can be loaded in any order: video frames come with their pixels."""
    for video, group in groupby(images, lambda image: isinstance(image, VideoFrame) and image.video):
        if not video:
            yield list(group)
            continue
        frames = cast(list[VideoFrame], list(group))
        chunk: list[ImageInfo] = []
        for frame, pixels in zip(frames, iterate_frame_pixels(frames), strict=True):
            chunk.append(DecodedImage(frame.id, frame.name, *pixels.size, pixels=pixels))
            if frame is frames[-1] or len(chunk) * frame.width * frame.height >= _MAX_CHUNK_PIXELS:
                yield chunk
                chunk = []
