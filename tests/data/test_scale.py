import pytest

from fsodbench.data.transforms.scale import Scale, choose_scale
from fsodbench.types import ImageInfo, ImageSet, Objects


@pytest.mark.parametrize(
    ("image_px", "object_px", "expected"),
    [
        (500, 200, Scale(448, None, 500)),  # The minimum input size.
        (1400, 48, Scale(700, None, 1400)),
        (640, 15, Scale(896, None, 640)),  # Within the tolerance of the target size, so no tiles.
        (4000, 48, Scale(672, 1344, 4000)),
        (4000, 6, Scale(672, 336, 4000)),  # The maximum zoom is 2.
    ],
)
def test_choose_scale_resizes_smallest_class_to_24_pixels(image_px, object_px, expected):
    objects = Objects.of(0, [0, 1], [(0, 0, object_px, object_px), (0, 0, 300, 300)])
    assert choose_scale(ImageSet(("a", "b"), (ImageInfo(0, "a.jpg", image_px, 400),), objects)) == expected
