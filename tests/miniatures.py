"""Small generated datasets with the real class names and the official directory layouts."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fsodbench.data.catalog import CLASSES
from fsodbench.data.export.drawing import get_class_colour

CELL_PX = 32
GRID_SIZE = 4
COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def write_miniature(dataset, directory, objects_per_class=4, seed=0, classes=None):
    """Write "voc", "coco", "dota", "dior" or "nwpu" into `directory` and return it.

    Training holds at least `objects_per_class` objects of each class (also after NWPU's split by seed), and
    the test set at least one. Images are 128 x 128 with up to 16 objects. `classes` replace the real names.
    """
    directory = Path(directory)
    _WRITERS[dataset](directory, _SceneGenerator(classes or CLASSES[dataset], seed), objects_per_class)
    return directory


class _SceneGenerator:
    def __init__(self, classes, seed):
        self.classes = classes
        self.rng = np.random.default_rng(seed)
        self.image_count = 0

    def generate_scenes(self, objects_per_class):
        """Yield `(number, image, [(name, box), ...])` for each image. No image has a class twice."""
        for _ in range(objects_per_class):
            order = self.rng.permutation(len(self.classes))
            for labels in np.array_split(order, -(-len(order) // GRID_SIZE**2)):
                self.image_count += 1
                yield self.image_count, *self.render_scene(labels)

    def render_scene(self, labels):
        side_px = CELL_PX * GRID_SIZE
        image = Image.fromarray(self.rng.integers(40, 90, (side_px, side_px, 3), np.uint8))
        objects = []
        for label, cell in zip(labels, self.rng.permutation(GRID_SIZE**2), strict=False):
            corner = np.array(divmod(cell, GRID_SIZE)) * CELL_PX + self.rng.integers(1, 5, 2)
            box = [*corner.tolist(), *(corner + self.rng.integers(16, 28, 2)).tolist()]
            draw = ImageDraw.Draw(image)
            (draw.ellipse if label % 2 else draw.rectangle)(box, fill=get_class_colour(label))
            objects.append((self.classes[label], box))
        return image, objects


def write_test_file(path, content):
    """Write text, bytes or a Pillow image to `path`, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def format_voc_xml(objects, name="", size=(128, 128), extra="<difficult>0</difficult>"):
    """Return VOC XML for `(name, box)` objects, with object N on line N + 1."""
    rows = "".join(
        f"<object><name>{label}</name>{extra}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for label, (x1, y1, x2, y2) in objects
    )
    size_xml = f"<size><width>{size[0]}</width><height>{size[1]}</height><depth>3</depth></size>"
    return f"<annotation><filename>{name}</filename>{size_xml}\n{rows}</annotation>\n"


def _write_voc(directory, generator, objects_per_class):
    parts = (
        (2007, "trainval", objects_per_class - objects_per_class // 2),
        (2012, "trainval", objects_per_class // 2),
        (2007, "test", 1),
    )
    for year, subset, count in parts:
        root = directory / "VOCdevkit" / f"VOC{year}"
        stems = []
        for number, image, objects in generator.generate_scenes(max(count, 1)):
            stems.append(f"{number:06d}" if year == 2007 else f"2008_{number:06d}")
            write_test_file(root / "JPEGImages" / f"{stems[-1]}.jpg", image)
            write_test_file(
                root / "Annotations" / f"{stems[-1]}.xml", format_voc_xml(objects, f"{stems[-1]}.jpg")
            )
        lists = {subset: stems} | ({"train": stems[::2], "val": stems[1::2]} if subset == "trainval" else {})
        for name, listed_stems in lists.items():
            write_test_file(
                root / "ImageSets/Main" / f"{name}.txt", "".join(f"{stem}\n" for stem in listed_stems)
            )


def _write_coco(directory, generator, objects_per_class):
    ids = dict(zip(generator.classes, COCO_IDS, strict=True))
    for subset, count in (("train2017", objects_per_class), ("val2017", 1)):
        images = []
        annotations = []
        for number, image, objects in generator.generate_scenes(count):
            name = write_test_file(directory / subset / f"{number:012d}.jpg", image).name
            images.append({"id": number, "file_name": name, "width": image.width, "height": image.height})
            for label, (x1, y1, x2, y2) in objects:
                geometry = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": number, "category_id": ids[label], **geometry}
                )
        categories = [{"id": i, "name": name, "supercategory": "thing"} for name, i in ids.items()]
        document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        write_test_file(directory / "annotations" / f"instances_{subset}.json", json.dumps(document))
        write_test_file(
            directory / "annotations" / f"captions_{subset}.json",
            json.dumps({"images": images, "annotations": []}),
        )


def _write_dota(directory, generator, objects_per_class):
    for subset, count in (("train", objects_per_class), ("val", 1), ("test", 1)):
        for number, image, objects in generator.generate_scenes(count):
            write_test_file(directory / subset / "images" / f"P{number:04d}.png", image)
            for version in ("1.0", "1.5") if subset != "test" else ():
                rows = [
                    f"{x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2} {name} 0"
                    for name, (x1, y1, x2, y2) in objects
                    if version == "1.5" or name != "container-crane"
                ]
                text = "\r\n".join(["imagesource:GoogleEarth", "gsd:0.25", *rows, ""])
                write_test_file(directory / subset / f"labelTxt-v{version}" / f"P{number:04d}.txt", text)


def _write_dior(directory, generator, objects_per_class):
    for subset, count in (
        ("train", objects_per_class - objects_per_class // 2),
        ("val", max(objects_per_class // 2, 1)),
        ("test", 1),
    ):
        stems = []
        for number, image, objects in generator.generate_scenes(count):
            stems.append(stem := f"{number:05d}")
            write_test_file(
                directory / f"JPEGImages-{'test' if subset == 'test' else 'trainval'}" / f"{stem}.jpg", image
            )
            write_test_file(
                directory / "Annotations/Horizontal Bounding Boxes" / f"{stem}.xml",
                format_voc_xml(objects, f"{stem}.jpg", extra=""),
            )
            oriented = "".join(
                f"<object><name>{name}</name><robndbox>"
                + "".join(
                    f"<x_{corner}>{x}</x_{corner}><y_{corner}>{y}</y_{corner}>"
                    for corner, x, y in (
                        ("left_top", x1 + 2, y1),
                        ("right_top", x2, y1 + 2),
                        ("right_bottom", x2 - 2, y2),
                        ("left_bottom", x1, y2 - 2),
                    )
                )
                + "</robndbox></object>"
                for name, (x1, y1, x2, y2) in objects
            )
            write_test_file(
                directory / "Annotations/Oriented Bounding Boxes" / f"{stem}.xml",
                f"<annotation>{oriented}</annotation>",
            )
        write_test_file(
            directory / "ImageSets/Main" / f"{subset}.txt", "".join(f"{stem}\n" for stem in stems)
        )


def _write_nwpu(directory, generator, objects_per_class):
    for number, image, objects in generator.generate_scenes(objects_per_class + objects_per_class // 2 + 2):
        write_test_file(directory / "positive image set" / f"{number:03d}.jpg", image)
        rows = (
            f"({x1:3},{y1:3}),({x2:3},{y2:3}),{generator.classes.index(name) + 1} \r\n"
            for name, (x1, y1, x2, y2) in objects
        )
        write_test_file(directory / "ground truth" / f"{number:03d}.txt", "".join(rows))
    for number in (1, 2):
        write_test_file(directory / "negative image set" / f"{number:03d}.jpg", generator.render_scene([])[0])


_WRITERS = {
    "voc": _write_voc,
    "coco": _write_coco,
    "dota": _write_dota,
    "dior": _write_dior,
    "nwpu": _write_nwpu,
}
