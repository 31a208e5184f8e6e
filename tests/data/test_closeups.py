import numpy as np
import pytest
from PIL import Image

from fsodbench.data.imaging.images import read_image_info
from fsodbench.data.sampling.closeups import Closeups, make_closeup


@pytest.mark.parametrize("box", [(100, 60, 140, 80), (0, 0, 30, 12), (20, 5, 290, 195), (280, 150, 300, 200)])
def test_closeup_box_matches_rendered_object(tmp_path, box):
    canvas = Image.new("RGB", (300, 200))
    canvas.paste("white", box)
    canvas.save(tmp_path / "a.png")
    image = read_image_info(tmp_path / "a.png")
    corners = np.array(box, float)
    views = [make_closeup(image, corners, index, 0.8, Closeups(side_px=64)) for index in range(16)]
    for view in views:
        (transformed,), (visible,) = view.transform_boxes(corners[None])
        pixels = view.render_pixels()
        rows, columns = np.nonzero(pixels[0].numpy() > 127)
        assert visible
        assert pixels.shape[1:] == view.size
        assert transformed == pytest.approx(
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1
        )
    assert views[5] == make_closeup(image, corners, 5, 0.8, Closeups(side_px=64))
    assert len(set(views)) > 8
