"""Reading and writing video frames, through PyAV."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from fsodbench.errors import DataError, UserError
from fsodbench.types import ImageInfo

if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = frozenset({"mp4", "m4v", "mov", "avi", "mkv", "webm", "mpg", "mpeg", "wmv", "mts", "ts"})
# FFmpeg's demuxers for those. Others, such as playlists, could open further files or URLs.
_DEMUXERS = "mov,avi,matroska,mpeg,mpegts,asf"
_DEFAULT_FRAME_RATE = 25
_TIME_BASE = Fraction(1, 90_000)


@dataclass(frozen=True, slots=True, kw_only=True)
class VideoFrame(ImageInfo):
    """One frame, without its pixels. Its size is that after the video's rotation."""

    video: Path
    index: int  # From 0, among all the video's frames.
    time_s: float  # Since the first frame.


def list_frames(path: Path, stem: str, stride: int = 1) -> list[VideoFrame]:
    """Every `stride`th frame, named `STEM_INDEX.jpg`. The whole video is decoded, which validates it."""
    frames = []
    start_s = 0.0
    for index, frame in enumerate(_decode_frames(path)):
        time_s = index / _DEFAULT_FRAME_RATE if frame.time is None else frame.time
        start_s = start_s if index else time_s
        if index % stride == 0:
            size = (frame.height, frame.width) if frame.rotation % 180 else (frame.width, frame.height)
            name = f"{stem}_{index:06}"
            frames.append(
                VideoFrame(name, f"{name}.jpg", *size, video=path, index=index, time_s=time_s - start_s)
            )
    if not frames:
        raise DataError(f"{path} contains no video frames.")
    return frames


def iterate_frame_pixels(frames: Sequence[VideoFrame]) -> Iterator[Image.Image]:
    """The upright RGB pixels of frames of one video, which are in ascending order."""
    indices = {frame.index for frame in frames}
    for index, frame in enumerate(_decode_frames(frames[0].video)):
        if index in indices:
            yield Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(frame.rotation, expand=True)
        if index == frames[-1].index:
            return


def encode_video(frames: Sequence[VideoFrame], edit_frame: Callable[[int, Image.Image], None]) -> bytes:
    """An H.264 MP4 of frames of one video at their times, after `edit_frame(position, pixels)` on each."""
    import av

    content = io.BytesIO()
    with av.open(content, "w", format="mp4") as container:
        stream = container.add_stream("h264", options={"crf": "20", "preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        # Chroma subsampling needs even sides.
        stream.cctx.width, stream.cctx.height = (
            side + side % 2 for side in (frames[0].width, frames[0].height)
        )
        stream.cctx.time_base = _TIME_BASE
        timestamp = -1
        for position, pixels in enumerate(iterate_frame_pixels(frames)):
            edit_frame(position, pixels)
            encoded = av.VideoFrame.from_image(pixels)
            timestamp = max(timestamp + 1, round(frames[position].time_s / _TIME_BASE))
            encoded.pts, encoded.time_base = timestamp, _TIME_BASE
            container.mux(stream.encode(encoded))
        container.mux(stream.encode())
    return content.getvalue()


def _decode_frames(path: Path) -> Iterator["av.VideoFrame"]:
    try:
        import av
    except ImportError:
        raise UserError(f"Reading the video {path} needs PyAV: pip install 'fsodbench[video]'.") from None
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"format_whitelist": _DEMUXERS}) as container,
        ):
            for stream in container.streams.video[:1]:
                stream.cctx.thread_type = "AUTO"
                yield from container.decode(stream)
    except av.FFmpegError as error:
        raise DataError(f"{path} cannot be read as a video: {error.strerror}.") from None
