"""The result of `Detector.predict`, as a table, as label files and as drawings."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd

from fsodbench.analysis.failures.outcomes import tabulate_detections
from fsodbench.analysis.readers.image_index import ImageIndex
from fsodbench.data.datasets import read_labels
from fsodbench.data.export.drawing import draw_predictions
from fsodbench.data.export.writers import Format, get_frame_fields, write_predictions
from fsodbench.data.imaging.video import VideoFrame
from fsodbench.data.names import find_class
from fsodbench.errors import DataError
from fsodbench.types import Detections, ImageSet


@dataclass(frozen=True, eq=False)
class Predictions:
    """Boxes are `xyxy` in each image's original pixels, after its EXIF orientation is applied."""

    images: ImageSet
    detections: Detections

    def above(self, threshold: float) -> Self:
        return replace(self, detections=self.detections[self.detections.score >= threshold])

    def with_ids(self, truth: str | Path | ImageSet) -> Self:
        """The same detections, with the image ids and category ids that `truth` gives to their names."""
        return replace(self, images=assign_ids(self.images, truth))

    def to_frame(self) -> pd.DataFrame:
        """Columns: image, class, x1, y1, x2, y2, score and, if there is a video, video, frame and time_s."""
        frames = pd.DataFrame(
            [get_frame_fields(image) if isinstance(image, VideoFrame) else {} for image in self.images.images]
        )
        table = tabulate_detections(self.images, self.detections)
        return table.join(frames.iloc[self.detections.image].reset_index(drop=True))

    def write(
        self,
        path: str | Path,
        format: Format = "coco",
        *,
        overwrite: bool = False,
        image_url: str | None = None,
    ) -> None:
        """One JSON file, or a directory of YOLO or VOC files. `overwrite` also replaces edited files.

        `image_url` is the URL of the images' directory, for `label-studio`.
        """
        write_predictions(
            self.images, self.detections, Path(path), format, overwrite=overwrite, image_url=image_url
        )

    def draw(self, directory: str | Path, *, overwrite: bool = False) -> list[Path]:
        return draw_predictions(self.images, self.detections, Path(directory), overwrite=overwrite)


def assign_ids(images: ImageSet, truth: str | Path | ImageSet) -> ImageSet:
    """`images` with the ids of `truth`, which must have all their file names and classes."""
    if not isinstance(truth, ImageSet):
        truth, _ = read_labels(Path(truth), verify_images=False)
    if not truth.category_ids:
        raise DataError(
            f"The ids must come from a COCO file, but this truth has the format {truth.format!r}."
        )
    index = ImageIndex(truth)
    return replace(
        images,
        images=tuple(
            replace(image, id=truth.images[index.find_by_name(image.name)].id) for image in images.images
        ),
        category_ids={name: truth.category_ids[find_class(name, truth.classes)] for name in images.classes},
    )
