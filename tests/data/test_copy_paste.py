"""Copy-paste, on coloured squares."""

import numpy as np
import pytest
from PIL import Image

from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.data.boxes import compute_iou
from fsodbench.data.imaging.images import read_image_info
from fsodbench.data.sampling.closeups import Closeups
from fsodbench.data.sampling.episodes import Episodes, Sampling
from fsodbench.data.sampling.training_sets import build_shot_set
from fsodbench.data.transforms.crops import Cropping
from fsodbench.data.transforms.resize import QuerySize
from fsodbench.types import ImageSet, Objects

SHOT, WITHHELD = (40, 50, 64, 70), (70, 80, 100, 104)


def write_image(path, colour):
    canvas = Image.new("RGB", (160, 140), (90, 90, 90))
    canvas.paste(colour, SHOT)
    canvas.paste((90, 90, 250), WITHHELD)
    canvas.save(path)
    return read_image_info(path)


@pytest.fixture
def queries(tmp_path):
    """Queries of a red and a green shot. Each image also has a blue object that is not a shot."""
    images = (
        write_image(tmp_path / "red.png", (250, 90, 90)),
        write_image(tmp_path / "green.png", (90, 250, 90)),
    )
    objects = Objects.of([0, 0, 1, 1], [0, 0, 1, 1], [SHOT, WITHHELD] * 2)
    data = build_shot_set(ImageSet(("red", "green"), images, objects), np.array([0, 2]), "ignore")
    sampling = Sampling(closeups=Closeups(share=1, side_px=120, paste=6))
    episodes = Episodes(data, sampling, QuerySize(short_side_px=140), Cropping(), seed=0)
    return [query for step in range(10) for query in episodes[step].queries]


def test_collage_labels_match_pasted_objects(queries):
    assert np.mean([len(query.boxes) for query in queries]) > 2
    for query in queries:
        pixels = query.view.render_pixels().numpy().astype(int)
        coloured = pixels - pixels.min(axis=0) > 100
        boxes = np.vstack([query.boxes, query.ignored])
        for channel, box in zip([*query.labels, *[2] * len(query.ignored)], boxes, strict=True):
            x1, y1, x2, y2 = np.rint(box).astype(int)
            assert coloured[channel, y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].all()
            coloured[channel, max(0, y1 - 2) : y2 + 2, max(0, x1 - 2) : x2 + 2] = False
        assert not coloured.any()
        assert not np.triu(compute_iou(boxes[:, None], boxes), 1).any()


def test_collages_are_cacheable_and_include_background_patches(queries):
    assert len({query.view for query in queries}) <= 2 * Closeups().per_object
    assert (
        len({patch.source for query in queries for patch in query.view.patches}) == 2
    )  # One window per shot.
    assert {patch.label for query in queries for patch in query.view.patches} == {0, 1, None}


def test_collage_cache_key_covers_patch_source_images(queries, tmp_path):
    view = next(
        query.view
        for query in queries
        if query.view.image.name == "red.png" and 1 in [patch.label for patch in query.view.patches]
    )
    loader = Loader(None, Runtime("cpu", "fp32"))
    original_keys = loader.reader.compute_keys(view)
    pixels = view.render_pixels()
    write_image(tmp_path / "green.png", (90, 200, 90))
    assert Loader(None, loader.runtime).reader.compute_keys(view) != original_keys
    assert view.render_pixels()[1].max() < pixels[1].max()
