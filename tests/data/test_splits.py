import shutil
from dataclasses import replace

import numpy as np
import pytest
from miniatures import write_test_file
from small_datasets import make_image, make_image_set

from fsodbench.data.imaging.images import find_images
from fsodbench.data.sampling.splits import ClassSplit, get_named_split, hold_out_images, resolve_split
from fsodbench.data.transforms.tiling import tile_images
from fsodbench.data.validation.leaks import find_leaks
from fsodbench.errors import DataError, StudyError
from fsodbench.types import ImageSet, Objects


@pytest.mark.parametrize(
    ("name", "base", "novel"),
    [("voc", 15, 5), ("coco", 60, 20), ("dota", 13, 3), ("dior", 15, 5), ("nwpu", 7, 3)],
)
def test_named_splits_have_published_class_counts(name, base, novel):
    split = get_named_split(name, "1")
    assert (len(split.base), len(split.novel), len(set(split.classes))) == (base, novel, base + novel)


def test_named_splits_equal_the_published_lists(get_shared_path):
    lists = get_shared_path("data/fewshot_splits")
    for number, line in enumerate((lists / "fsrw/voc_novels.txt").read_text().split()[:3], start=1):
        assert get_named_split("voc", str(number)).novel == tuple(line.split(","))
    darknet = (lists / "fsrw/coco.names").read_text().splitlines()
    coco = resolve_split(get_named_split("coco", "1"), darknet)
    assert [darknet.index(name) for name in coco.novel] == [
        *range(7),
        8,
        *range(14, 20),
        39,
        56,
        57,
        58,
        60,
        62,
    ]


def test_resolve_split_uses_dataset_spellings():
    classes = ["Tennis Court", "ship", "Wind mill"]
    split = ClassSplit("custom", (), ("tennis-court",))
    assert resolve_split(split, classes).classes == ("Tennis Court",)
    assert resolve_split(split, classes, all_other_base=True).base == ("ship", "Wind mill")
    with pytest.raises(DataError, match="did you mean 'ship'"):
        resolve_split(ClassSplit("custom", (), ("shop",)), classes)
    with pytest.raises(StudyError, match="named twice"):
        resolve_split(ClassSplit("custom", ("SHIP",), ("ship",)), classes)


@pytest.mark.parametrize("seed", range(10))
def test_rare_class_is_in_both_subsets_in_any_file_order(seed):
    images = make_image_set([[0]] * 36 + [[0, 1]] * 2 + [[2]] * 2)
    kept, held_out = hold_out_images(images, 0.2, seed)
    assert set(kept.objects.label) == set(held_out.objects.label) == {0, 1, 2}
    assert (len(kept.images), len(held_out.images)) == (31, 9)
    assert set(hold_out_images(images.with_images(np.arange(40)[::-1]), 0.2, seed)[1].images) == set(
        held_out.images
    )


@pytest.fixture
def related_images(tmp_path):
    for name in ("a", "b", "P1__1__0___0", "P1__1__824___0", "P2__1__0___0"):
        write_test_file(tmp_path / f"{name}.png", make_image(name))
    shutil.copy(tmp_path / "a.png", tmp_path / "z.png")
    return ImageSet((), tuple(find_images(tmp_path)), Objects.of())


def test_copies_and_tiles_of_one_scene_are_leaks(related_images):
    def select_images(*names):
        return replace(
            related_images, images=tuple(image for image in related_images.images if image.id in names)
        )

    assert not find_leaks(select_images("a", "P1__1__0___0"), select_images("b", "P2__1__0___0"))
    assert find_leaks(select_images("a", "b"), select_images("z")) == [(0, 0, "is a duplicate of")]
    assert find_leaks(select_images("P1__1__0___0"), select_images("P1__1__824___0"))
    windows = tile_images(select_images("b"), 40, 0).tiles
    assert find_leaks(windows.with_images([0]), windows.with_images([1]))


@pytest.mark.parametrize("seed", range(8))
def test_hold_out_creates_no_leaks(related_images, seed):
    for images in (related_images, tile_images(related_images, 40, 0).tiles):
        kept, held_out = hold_out_images(images, 0.5, seed)
        assert kept.images and held_out.images
        assert not find_leaks(kept, held_out)
