"""A generated dataset with the classes, image sizes and object counts of the VOC subset, for `gpu.py`."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fsodbench.data.catalog import CLASSES

_SIZES = (
    [(500, 375)] * 10 + [(500, 333)] * 4 + [(375, 500)] * 2 + [(333, 500), (500, 281), (500, 400), (500, 500)]
)


def write_dataset(directory: Path, image_count: int) -> Path:
    """Write `image_count` training images and as many test images in COCO format. A class is a colour."""
    rng = np.random.default_rng(0)
    classes = CLASSES["voc"]
    colours = rng.integers(256, size=(len(classes), 3)).tolist()
    for subset in ("train", "test"):
        (directory / subset).mkdir(parents=True)
        images, annotations = [], []
        for index in range(image_count):
            width, height = _SIZES[rng.integers(len(_SIZES))]
            image = Image.fromarray(rng.integers(90, 160, (24, 32, 3), np.uint8)).resize((width, height))
            for number in range(min(1 + int(rng.exponential(2.5)), 30)):
                label = int(rng.integers(len(classes))) if number else index % len(classes)
                sides = rng.uniform(24, np.array([width, height]) * 0.6).astype(int)
                x, y = rng.integers(np.array([width, height]) - sides).tolist()
                ImageDraw.Draw(image).ellipse([x, y, x + sides[0], y + sides[1]], fill=tuple(colours[label]))
                box = [x, y, *sides.tolist()]
                annotations.append(
                    {"id": len(annotations), "image_id": index, "category_id": label, "bbox": box}
                )
            image.save(directory / subset / f"{subset}{index}.jpg")
            images.append(
                {"id": index, "file_name": f"{subset}{index}.jpg", "width": width, "height": height}
            )
        categories = [{"id": label, "name": name} for label, name in enumerate(classes)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (directory / "annotations").mkdir(exist_ok=True)
        (directory / "annotations" / f"instances_{subset}.json").write_text(json.dumps(document))
    return directory
