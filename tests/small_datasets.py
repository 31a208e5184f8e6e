"""Image sets and one-image datasets small enough to check by hand."""

import json
import zlib

import numpy as np
from miniatures import format_voc_xml, write_test_file
from PIL import Image

from fsodbench.types import ImageInfo, ImageSet, Objects

FORMATS = ("voc", "coco", "yolo", "dota", "nwpu")
NAMES = ("airplane", "ship")
OBJECTS = (("airplane", (10, 20, 50, 60)), ("ship", (60, 10, 90, 30)))


def make_image(seed=0, size=(100, 80)):
    """Return a smooth random image that depends only on `seed` and `size`."""
    rng = np.random.default_rng(zlib.crc32(str(seed).encode()))
    return Image.fromarray(rng.integers(0, 256, (20, 25, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)


def make_coco_document(objects=OBJECTS, name="a.jpg", size=(100, 80), names=NAMES):
    annotations = [
        {"id": 0, "image_id": 1, "category_id": names.index(label), "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for label, (x1, y1, x2, y2) in objects
    ]
    return {
        "images": [{"id": 1, "file_name": name, "width": size[0], "height": size[1]}],
        "categories": [{"id": index, "name": label} for index, label in enumerate(names)],
        "annotations": annotations,
    }


def write_single_image_dataset(format, directory, objects=OBJECTS, stem="a"):
    """Write one 100 x 80 image with its labels, and return the label file."""
    write_test_file(directory / "images" / f"{stem}.jpg", make_image(directory / stem))
    if format == "voc":
        return write_test_file(
            directory / "Annotations" / f"{stem}.xml", format_voc_xml(objects, f"{stem}.jpg", (100, 80))
        )
    if format == "coco":
        return write_test_file(
            directory / f"{stem}.json", json.dumps(make_coco_document(objects, f"{stem}.jpg"), indent=1)
        )
    rows = []
    for name, (x1, y1, x2, y2) in objects:
        normalised_box = f"{(x1 + x2) / 200} {(y1 + y2) / 160} {(x2 - x1) / 100} {(y2 - y1) / 80}"
        rows.append(
            {
                "yolo": f"{NAMES.index(name)} {normalised_box}\n",
                "dota": f"{x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2} {name} 0\n",
                "nwpu": f"({x1},{y1}),({x2},{y2}),{NAMES.index(name) + 1}\n",
            }[format]
        )
    if format == "yolo":
        write_test_file(directory / "classes.txt", "\n".join(NAMES))
    label_directory = {"yolo": "labels", "dota": "labelTxt", "nwpu": "ground truth"}[format]
    return write_test_file(directory / label_directory / f"{stem}.txt", "".join(rows))


def list_objects(images, rows=slice(None)):
    """Return the objects at `rows` as `(class name, box)`."""
    objects = images.objects[rows]
    boxes = map(tuple, objects.boxes.round(6).tolist())
    return tuple(zip((images.classes[label] for label in objects.label), boxes, strict=True))


def make_image_set(labels_by_image, classes=("a", "b", "c")):
    """Return images without files. Each object is a 10 x 10 box that overlaps no other."""
    rows = [
        (image, label, position)
        for image, labels in enumerate(labels_by_image)
        for position, label in enumerate(labels)
    ]
    image, label, position = np.array(rows).T
    boxes = np.column_stack([position * 20, position * 0, position * 20 + 10, position * 0 + 10])
    images = tuple(ImageInfo(index, f"{index}.jpg", 400, 100) for index in range(len(labels_by_image)))
    return ImageSet(classes, images, Objects.of(image, label, boxes))
