"""Query augmentation, on an image with two uniformly coloured objects."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from fsodbench.data.transforms.augment import Augmentation, View, sample_view
from fsodbench.data.transforms.resize import QuerySize
from fsodbench.types import ImageInfo

SIZE = QuerySize(short_side_px=60, long_side_px=100)
COLOURS = [(250, 0, 0), (0, 250, 0)]
BOXES = np.array([[4.0, 6, 24, 22], [44, 20, 74, 38]])


@pytest.fixture
def image(tmp_path):
    canvas = Image.new("RGB", (80, 40))
    for colour, box in zip(COLOURS, BOXES.astype(int).tolist(), strict=True):
        canvas.paste(colour, box)
    canvas.save(path := tmp_path / "a.png")
    return ImageInfo(0, path.name, 80, 40, path)


def find_colour_box(pixels, label):
    """The box of the pixels that have a class's colour."""
    is_match = (pixels.float() - torch.tensor(COLOURS[label]).view(3, 1, 1)).abs().amax(dim=0) < 125
    ys, xs = is_match.nonzero().T.tolist()
    return [min(xs), min(ys), max(xs) + 1, max(ys) + 1]


def test_flipped_view_transforms_boxes(image):
    view = View(image, (80, 160), antialias=False, flips=(True, False))
    assert view.transform_boxes(BOXES)[0].tolist() == [[112, 12, 152, 44], [12, 40, 72, 76]]
    assert replace(view, flips=(False, True)).transform_boxes(BOXES)[0][0].tolist() == [8, 36, 48, 68]


def test_crop_window_keeps_boxes_with_half_their_area(image):
    for right, kept in ((59, True), (58, False)):
        view = View(image, (40, right), antialias=False, window=(0, 0, right, 40))
        assert view.transform_boxes(BOXES)[1].tolist() == [True, kept]


def test_boxes_match_pixels_after_flip_crop_and_resize(image):
    settings = Augmentation(vertical_flip=0.5, crop=0.7, short_sides_px=(40, 48))
    views = [sample_view(image, BOXES, SIZE, settings, np.random.default_rng(i)) for i in range(40)]
    for view in views:
        (boxes, kept) = view.transform_boxes(BOXES)
        pixels = view.render_pixels()
        assert pixels.shape[1:] == view.size
        assert kept.any()
        for label in np.flatnonzero(kept):
            np.testing.assert_allclose(find_colour_box(pixels, label), boxes[label], atol=1)
    assert len({view.flips for view in views}) == 4
    assert {min(view.size) for view in views} == {40, 48}
    assert {view.is_cacheable for view in views} == {True, False}


def test_jitter_and_erasing_are_bounded_and_deterministic(image):
    settings = Augmentation(flip=0, jitter=0.4, erase=1)
    for seed in range(10):
        view = sample_view(image, BOXES, SIZE, settings, np.random.default_rng(seed))
        assert np.all(abs(np.subtract(view.jitter, [1, 1, 1, 0])) <= [0.4, 0.4, 0.4, 0.1])
        x1, y1, x2, y2 = view.erased
        assert 0.015 < (x2 - x1) * (y2 - y1) / np.prod(view.size) <= 0.2
        assert len(view.render_pixels()[:, y1:y2, x1:x2].flatten(1).unique(dim=1).T) == 1
        assert torch.equal(view.render_pixels(), view.render_pixels())
        assert not view.is_cacheable
