"""Generated datasets in CD-FSOD's layout."""

import json

from miniatures import write_test_file
from small_datasets import make_coco_document, make_image

CLASSES = ("crab", "kelp")
BOXES = ((10, 20, 50, 60), (60, 10, 90, 30), (55, 45, 95, 75))
# By file, each image's labels as (class, index into BOXES). The files are not nested, 0.jpg has other labels
# in each, and the 3-shot file is one box short.
LABELS = {
    "1_shot": {"0.jpg": [("crab", 0)], "1.jpg": [("kelp", 1)]},
    "3_shot": {
        "0.jpg": [("kelp", 1)],
        "2.jpg": [("crab", 0), ("crab", 1)],
        "3.jpg": [("crab", 2), ("kelp", 0)],
    },
    "test": {"0.jpg": [("crab", 0), ("kelp", 2)], "1.jpg": [("kelp", 1)]},
}


def write_coco_file(path, labels_by_image):
    document = make_coco_document((), names=CLASSES) | {"images": []}
    for image_id, (name, labels) in enumerate(labels_by_image.items()):
        part = make_coco_document([(label, BOXES[index]) for label, index in labels], name, names=CLASSES)
        document["images"].append(part["images"][0] | {"id": image_id})
        for annotation in part["annotations"]:
            document["annotations"].append(
                annotation | {"id": len(document["annotations"]), "image_id": image_id}
            )
    write_test_file(path, json.dumps(document))


def write_target(directory):
    """Write one target. Its `train` and `test` directories hold different images of the same names."""
    for stem, labels_by_image in LABELS.items():
        write_coco_file(directory / "annotations" / f"{stem}.json", labels_by_image)
        subset = "test" if stem == "test" else "train"
        for name in labels_by_image:
            write_test_file(directory / subset / name, make_image(f"{directory.name}/{subset}/{name}"))
    return directory


def make_study(**keys):
    """A tiny study, as a dict, of a dataset that `write_target` wrote."""
    dataset = {"name": "target", "novel": "all"}
    return {"recipe": "tiny", "shots": [1, 3], "seeds": [0, 1], "methods": ["tfa"], "dataset": dataset} | keys
