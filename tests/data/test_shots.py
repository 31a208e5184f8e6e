import json
from dataclasses import replace

import numpy as np
import pytest
from miniatures import write_miniature, write_test_file
from pycocotools.coco import COCO
from small_datasets import list_objects, make_image_set

from fsodbench.data.datasets import open_dataset, read_labels
from fsodbench.data.sampling.shot_lists import import_shots
from fsodbench.data.sampling.shots import read_shots, sample_shots, write_shots
from fsodbench.data.sampling.training_sets import IGNORED, build_shot_set
from fsodbench.data.transforms.tiling import tile_images
from fsodbench.errors import DataError
from fsodbench.types import ImageInfo, ImageSet, Objects

IMAGES = make_image_set([[0, 0, 0, 1]] * 8 + [[2, 2]])


def describe_objects(images, rows):
    return [
        (images.images[i].name, *description)
        for i, description in zip(images.objects.image[rows], list_objects(images, rows), strict=True)
    ]


def test_samples_have_k_distinct_objects_and_are_nested():
    rows = sample_shots(IMAGES, ["b", "a"], 5, seed=3)
    assert len(set(rows)) == 10 and IMAGES.objects.label[rows].tolist() == [1] * 5 + [0] * 5
    assert sample_shots(IMAGES, ["a"], 3, seed=3).tolist() == rows[5:8].tolist()
    assert sample_shots(IMAGES, ["a"], 5, seed=4).tolist() != rows[5:].tolist()


def test_sample_is_independent_of_file_order_and_other_classes():
    other = IMAGES.with_images(range(8, -1, -1)).with_objects(slice(None, None, -1)).with_classes(["c", "a"])
    assert describe_objects(other, sample_shots(other, ["a"], 5, 1)) == describe_objects(
        IMAGES, sample_shots(IMAGES, ["a"], 5, 1)
    )


def test_sampling_is_uniform():
    counts = np.bincount([sample_shots(IMAGES, ["a"], 1, seed)[0] for seed in range(2400)])
    assert (abs(counts[IMAGES.objects.label[: len(counts)] == 0] - 100) < 40).all()


def test_difficult_crowd_empty_and_duplicate_boxes_are_not_sampled():
    boxes = [(0, 0, 9, 9), (1, 1, 9, 9), (2, 2, 9, 2), (3, 3, 9, 9), (3, 3, 9, 9), (0, 0, 50, 50)]
    objects = Objects.of(0, 0, boxes, difficult=[1, 0, 0, 0, 0, 0], crowd=[0, 1, 0, 0, 0, 0])
    images = replace(IMAGES, objects=objects)
    assert sorted(sample_shots(images, ["a"], 2, 0)) == [3, 5]
    assert sample_shots(images, ["a"], 1, 0, side_range_px=(32, 96)).tolist() == [5]
    with pytest.raises(DataError, match=r"'a' has 2 usable objects \(of 6\) but 5 shots"):
        sample_shots(images, ["a"], 5, 0)


def test_shot_list_round_trips_and_loads_in_pycocotools(tmp_path):
    train = open_dataset(write_miniature("voc", tmp_path / "voc")).train
    for images in (tile_images(train, 64, 0.5).tiles, train):
        rows = sample_shots(images, ["sofa", "bird"], 4, 0)
        write_shots(images, rows, path := tmp_path / "lists/4shot.json")
        assert read_shots(images, path).tolist() == rows.tolist()
        assert import_shots(images, path.parent, ["sofa", "bird"], 4, 0).tolist() == rows.tolist()
    reference = COCO(path)
    assert len(reference.getAnnIds(catIds=reference.getCatIds(catNms=["bird"]), iscrowd=False)) == 4
    assert all(
        (tmp_path / "voc/VOCdevkit" / image["file_name"]).is_file() for image in reference.imgs.values()
    )
    with pytest.raises(DataError, match="labels changed"):
        read_shots(train.with_objects(np.arange(len(train.objects)) != rows[0]), path)
    with pytest.raises(DataError, match="format version"):
        read_shots(
            train, write_test_file(path, path.read_text().replace('"format_version":2', '"format_version":3'))
        )


def test_image_list_is_resolved_by_seed(tmp_path):
    write_test_file(tmp_path / "box_5shot_a_train.txt", "/home/someone/JPEGImages/1.jpg\r\n0002")
    write_test_file(tmp_path / "seed1/box_5shot_a_train.txt", "3\n4\n")
    write_test_file(tmp_path / "seed1/box_7shot_a_train.txt", "3\n4\n")
    write_test_file(tmp_path / "seed2/box_5shot_a_train.txt", "3\n77\n")
    for seed, expected in ((0, {1, 2}), (1, {3, 4})):
        rows = import_shots(IMAGES, tmp_path, ["a"], 5, seed)
        assert len(set(rows)) == 5 and set(IMAGES.objects.image[rows]) == expected
    assert len({frozenset(import_shots(IMAGES, tmp_path / "seed1", ["a"], 5, seed)) for seed in range(9)}) > 1
    for classes, shots, seed, cause in [
        (["a"], 5, 2, "not among the training images: 77"),
        (["a"], 5, 3, "its seeds are 0, 1, 2"),
        (["a"], 7, 1, "lists 6 usable objects of 'a'"),
        (["a"], 9, 0, "it has lists for 5, 7 shots"),
        (["a", "b"], 5, 0, "no 5-shot list for 'b'"),
    ]:
        with pytest.raises(DataError, match=cause):
            import_shots(IMAGES, tmp_path, classes, shots, seed)


def test_published_nwpu_lists_import(get_shared_path):
    train = open_dataset(get_shared_path("data/nwpu_vhr10")).train
    lists = get_shared_path("data/fewshot_splits/sae_fsdet/few_shot_ann/vhr10")
    rows = import_shots(train, lists, train.classes, 10, 0)
    assert np.bincount(train.objects.label[rows]).tolist() == [10] * 10
    with pytest.raises(DataError, match="16 usable objects of 'storage tank'"):
        import_shots(train, lists, train.classes, 20, 0)


@pytest.mark.parametrize(
    "layout", ["fsrw/vocsplit", "meta_detr/voc_fewshot_split1", "fsod_vfm/Pascal/vocsplit/split1"]
)
def test_published_voc_lists_report_missing_images(get_shared_path, layout):
    train = open_dataset(get_shared_path("data/voc2007_subset")).train
    with pytest.raises(DataError, match=r"not among the training images: .*\.jpg"):
        import_shots(train, get_shared_path(f"data/fewshot_splits/{layout}"), ["bird", "sofa"], 10, 1)


def test_published_coco_files_resolve_to_their_boxes(get_shared_path):
    lists = get_shared_path("data/fewshot_splits")
    images, _ = read_labels(lists / "meta_detr/coco_fewshot/seed1/10shot.json", verify_images=False)
    rows = import_shots(images, lists / "meta_detr/coco_fewshot", ["tv", "truck"], 10, 1)
    assert [name for name, _ in list_objects(images, rows)] == ["tv"] * 10 + ["truck"] * 10

    buses, _ = read_labels(lists / "mmfewshot_coco_samples/bus.json", verify_images=False)
    as_2014 = tuple(replace(image, name=f"COCO_train2014_{image.id:012d}.jpg") for image in buses.images)
    rows = import_shots(replace(buses, images=as_2014), lists / "mmfewshot_coco_samples", ["bus"], 10, 0)
    assert sorted(rows) == list(range(10))


def test_published_boxes_match_with_one_pixel_offset(get_shared_path):
    lists = get_shared_path("data/fewshot_splits/fsod_vfm/Pascal/vocsplit/split1")
    examples = json.loads((lists / "2shot_seed33.json").read_text())["bird"]
    files = tuple(
        ImageInfo(index, example["image"].split("/")[-1], 500, 500) for index, example in enumerate(examples)
    )
    boxes = [(x + 1, y + 1, x + w, y + h) for x, y, w, h in (example["bbox"] for example in examples)]
    images = ImageSet(("bird",), files, Objects.of([0, 0, 1], 0, [(400, 400, 450, 450), *boxes]))
    assert sorted(import_shots(images, lists, ["bird"], 2, 0)) == [1, 2]


def test_import_rejects_conflicting_lists_of_several_splits(tmp_path):
    for name, classes, seed in (("1", ["a", "b"], 0), ("2", ["b", "a"], 0), ("1", ["a"], 1)):
        write_shots(
            IMAGES, sample_shots(IMAGES, classes, 3, seed), tmp_path / f"split{name}-3shot-seed{seed}.json"
        )
    assert import_shots(IMAGES, tmp_path, ["a"], 3, 0).tolist() == sample_shots(IMAGES, ["a"], 3, 0).tolist()
    write_shots(IMAGES, sample_shots(IMAGES, ["a"], 3, 9), tmp_path / "split3-3shot-seed0.json")
    with pytest.raises(DataError, match="different 3-shot lists"):
        import_shots(IMAGES, tmp_path, ["a"], 3, 0)


def test_listed_difficult_objects_are_labels_and_supports(tmp_path):
    images = make_image_set([[0, 0, 1], [0], [0]], classes=("a", "b"))
    images.objects.difficult[[0, 3]] = True
    image_list = write_test_file(tmp_path / "box_3shot_a_train.txt", "0\n1\n")
    rows = import_shots(images, image_list, ["a"], 3, 0)
    assert sorted(rows) == [0, 1, 3]
    assert {import_shots(images, image_list, ["a"], 1, seed).item() for seed in range(9)} == {1}
    box_list = write_test_file(
        tmp_path / "1shot.json", json.dumps({"a": [{"image": "1.jpg", "bbox": [0, 0, 10, 10]}]})
    )
    assert import_shots(images, box_list, ["a"], 1, 0).tolist() == [3]

    training = build_shot_set(images, np.append(rows, 2), "ignore")
    assert sorted(describe_objects(training.images, training.supports[0])) == describe_objects(
        images, [0, 1, 3]
    )
    assert images.objects.difficult[[0, 3]].all()


@pytest.mark.parametrize(("other_objects", "region_count"), [("ignore", 4), ("background", 0)])
def test_exported_ignore_regions_equal_those_of_training(tmp_path, other_objects, region_count):
    images = make_image_set([[0, 0, 1, 2], [1, 0, 1], [0]]).with_classes(["a", "b"])
    rows = np.array([3, 0])
    write_shots(images, rows, path := tmp_path / "1shot.json", other_objects)
    reference = COCO(path)
    regions = reference.loadAnns(reference.getAnnIds(iscrowd=True))
    training = build_shot_set(images, rows, other_objects).images
    expected = training.objects[training.objects.label == IGNORED]
    assert len(regions) == region_count and not any("ignore" in region for region in regions)
    assert [(region["image_id"], region["bbox"][0]) for region in regions] == [
        (training.images[image].id, box[0]) for image, box in zip(expected.image, expected.boxes, strict=True)
    ]
    assert read_shots(images, path).tolist() == [3, 0]
    write_test_file(plain_path := tmp_path / "plain.json", json.dumps(reference.dataset | {"info": {}}))
    for list_path in (path, plain_path):
        assert {tuple(import_shots(images, list_path, ["b", "a"], 1, seed)) for seed in range(9)} == {(3, 0)}


def test_version_1_list_loads(tmp_path):
    document = {
        "info": {"fsodbench_content": "shots", "format_version": 1},
        "images": [{"id": 1, "file_name": "1.jpg", "width": 400, "height": 100, "name": "1.jpg"}],
        "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}, {"id": 3, "name": "c"}],
        "annotations": [
            {"id": 1, "image_id": 1, "category_id": 1, "bbox": [40, 0, 10, 10], "area": 100, "iscrowd": 0}
        ],
    }
    assert read_shots(IMAGES, write_test_file(tmp_path / "1shot.json", json.dumps(document))).tolist() == [6]
