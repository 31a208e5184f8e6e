"""Episode sampling, on images whose objects are uniform blocks of their class's colour."""

from collections import Counter
from typing import get_args

import numpy as np
import pytest
from PIL import Image

from fsodbench.data.sampling.episodes import Episodes, Sampling
from fsodbench.data.sampling.training_sets import build_base_set, build_shot_set
from fsodbench.data.transforms.augment import Augmentation
from fsodbench.data.transforms.crops import Cropping, Mode
from fsodbench.data.transforms.resize import QuerySize
from fsodbench.types import ImageInfo, ImageSet, Objects

CLASSES = ("a", "b", "c", "d")
SIZE = QuerySize(short_side_px=60, long_side_px=100)
COLOURS = [(250, 0, 0), (0, 250, 0), (0, 0, 250), (250, 250, 0)]
BOXES = np.array([[4.0, 6, 24, 22], [44, 20, 74, 38]])


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Eight 80 x 40 images. Image i has class i % 4 on the left and the next class on the right."""
    directory = tmp_path_factory.mktemp("blocks")
    infos = []
    labels = []
    for index in range(8):
        canvas = Image.new("RGB", (80, 40))
        labels += [index % 4, (index + 1) % 4]
        for label, box in zip(labels[-2:], BOXES.astype(int).tolist(), strict=True):
            canvas.paste(COLOURS[label], box)
        canvas.save(path := directory / f"{index}.png")
        infos.append(ImageInfo(index, path.name, 80, 40, path))
    return ImageSet(CLASSES, tuple(infos), Objects.of(np.repeat(range(8), 2), labels, np.tile(BOXES, (8, 1))))


def make_episodes(data, seed=0, cropping=None, **sampling):
    return Episodes(data, Sampling(**{"batch": 2} | sampling), SIZE, cropping or Cropping(side_px=32), seed)


def test_episode_depends_only_on_seed_and_step(images):
    def describe_episode(episode):
        return [(query.view, query.seed) for query in episode.queries], episode.supports

    data = build_base_set(images, CLASSES, "background")
    forward = [describe_episode(make_episodes(data)[step]) for step in range(4)]
    assert [describe_episode(make_episodes(data)[step]) for step in (3, 2, 1, 0)] == forward[::-1]
    assert describe_episode(make_episodes(data, seed=1)[0]) != forward[0] != forward[1]


@pytest.mark.parametrize("queries", ["shuffled", "by_shape"])
def test_epochs_sample_every_image_equally_often(images, queries):
    episodes = make_episodes(build_base_set(images, CLASSES, "background"), queries=queries)
    image_counts = Counter(query.view.image.id for step in range(8) for query in episodes[step].queries)
    assert image_counts == dict.fromkeys(range(8), 2)


@pytest.mark.parametrize("queries", ["shuffled", "by_class"])
def test_queries_are_labelled_only_with_episode_classes(images, queries):
    episodes = make_episodes(
        build_base_set(images, CLASSES, "background"), ways=2, support_shots=3, queries=queries
    )
    for episode in map(episodes.__getitem__, range(10)):
        ways = episode.supports.labels
        assert len(set(ways)) == 2
        assert len(set(episode.supports.crops)) == 6
        assert any(len(query.labels) for query in episode.queries)
        for query in episode.queries:
            assert set(query.labels) == {query.view.image.id % 4, (query.view.image.id + 1) % 4} & set(ways)


@pytest.mark.parametrize("mode", get_args(Mode))
def test_support_box_contains_its_class_in_every_crop_mode(images, mode):
    augment = Augmentation(vertical_flip=0.5, flip_supports=True)
    data = build_base_set(images, CLASSES, "background")
    cropping = Cropping(mode=mode, side_px=48)
    supports = make_episodes(data, cropping=cropping, support_shots=2, augment=augment)[0].supports
    for label, crop in zip(np.repeat(supports.labels, 2), supports.crops, strict=True):
        x1, y1, x2, y2 = crop.compute_box().round().astype(int)
        inside = crop.render_pixels()[:, y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].float().mean(dim=(1, 2))
        np.testing.assert_allclose(inside, COLOURS[label], atol=8)


@pytest.mark.parametrize(("other_objects", "ignored"), [("ignore", 1), ("background", 0)])
def test_finetune_episodes_label_only_the_shots(images, other_objects, ignored):
    left_objects = np.arange(0, 8, 2)  # One of each class.
    episodes = make_episodes(build_shot_set(images, left_objects, other_objects), support_shots=5)
    for episode in map(episodes.__getitem__, range(6)):
        assert [crop.image.id for crop in episode.supports.crops] == [0, 1, 2, 3]
        for query in episode.queries:
            assert query.labels.tolist() == [query.view.image.id]
            assert len(query.ignored) == ignored
