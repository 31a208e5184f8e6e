from typing import get_args

import numpy as np
import pytest
from PIL import Image

from fsodbench.data.imaging.images import read_image_info
from fsodbench.data.transforms.crops import Crop, Cropping, Mode

BOXES = [(120, 60, 200, 100), (0, 0, 24, 30), (270, 20, 300, 200), (0, 0, 300, 200)]


def write_red_object_image(directory, box):
    canvas = Image.new("RGB", (300, 200), "blue")
    canvas.paste("red", box)
    canvas.save(directory / "image.png")
    return read_image_info(directory / "image.png")


@pytest.mark.parametrize("mode", get_args(Mode))
@pytest.mark.parametrize("box", BOXES)
def test_crop_box_matches_rendered_object(tmp_path, mode, box):
    crop = Crop(
        write_red_object_image(tmp_path, box), box, Cropping(mode=mode, side_px=96), flips=(True, False)
    )
    red = crop.render_pixels()[0].numpy() > 160
    (x1, y1, x2, y2) = np.rint(crop.compute_box()).astype(int)
    assert red.shape == (96, 96) and x2 - x1 > 4 and y2 - y1 > 4
    assert red[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].all()
    if mode != "reflect":  # Reflection padding repeats the object.
        assert red.sum() == red[max(y1 - 2, 0) : y2 + 2, max(x1 - 2, 0) : x2 + 2].sum()


@pytest.mark.parametrize(
    ("mode", "query_scale", "width"),
    [
        ("same_size", 0.5, 100),
        ("keep_size", 0.5, 40),
        ("keep_size", 3.0, 100),
        ("context", 0.5, 40),
        ("mixed", 0.5, 40),
        ("mixed", 1.0, 100),
        ("adaptive", 0.1, 32),
    ],
)
def test_crop_mode_determines_object_size(tmp_path, mode, query_scale, width):
    settings = Cropping(mode=mode, side_px=150, margin=0.25)
    x1, _, x2, _ = Crop(
        write_red_object_image(tmp_path, BOXES[0]), BOXES[0], settings, query_scale
    ).compute_box()
    assert x2 - x1 == pytest.approx(width)
