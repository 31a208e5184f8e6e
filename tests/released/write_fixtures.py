"""Write `v0.1.0/` with the code of commit e506f8f. Later versions must open these files, so keep them as is.

    PYTHONPATH=CHECKOUT_OF_E506F8F python -P tests/released/write_fixtures.py

The store's manifest records absolute paths, so everything is written in WORK_DIRECTORY and then copied.
"""

import importlib
import json
import os
import shutil
import tomllib
from pathlib import Path
from unittest import mock

from PIL import Image

import fsodbench

FIXTURE_DIRECTORY = Path(__file__).parent / "v0.1.0"
WORK_DIRECTORY = Path("/tmp/fsodbench-0.1.0")
CLASSES = ("cross", "target", "flag")
FITTED_METHODS = ("proto_rcnn", "ffa", "xqsa")
DETECTIONS_PER_IMAGE = 10
IMAGE_SIDE_PX = 112

NARROW_SETTINGS = """
support = { side_px = 32 }
backbone = { principal = 6, learned = 2 }
base = { steps = 20 }
finetune = { steps = 40 }
parts.ffa = { key_width = 4 }
detectors.rcnn.detector = { score_threshold = 0.0 }
detectors.rcnn.rpn = { width = 4 }
detectors.rcnn.regions = { reduced = 2, hidden = 8 }
detectors.fcos = { head = { width = 4 } }
detectors.proto = { detector = { width = 4, hidden = 8 } }
"""
STUDY = f"""recipe = "tiny"
shots = [1, 2]
seeds = [0]
methods = ["ffa"]

[dataset]
name = "scenes"
path = "data"
base = ["cross", "target"]
novel = ["flag"]

[settings.tiny]{NARROW_SETTINGS}"""


def write_dataset(directory):
    """Generated scenes at half size, with the labels of CLASSES only."""
    import_released("data.scenes").write_scenes(directory, train_images=16, test_images=6, size_px=224)
    for path in directory.glob("*/*.jpg"):
        Image.open(path).resize((IMAGE_SIDE_PX, IMAGE_SIDE_PX)).save(path, quality=60)
    for path in directory.glob("annotations/*.json"):
        document = json.loads(path.read_bytes())
        document["categories"] = document["categories"][: len(CLASSES)]
        for image in document["images"]:
            image.update(width=IMAGE_SIDE_PX, height=IMAGE_SIDE_PX)
        document["annotations"] = [
            entry | {"bbox": [value / 2 for value in entry["bbox"]], "area": entry["area"] / 4}
            for entry in document["annotations"]
            if entry["category_id"] <= len(CLASSES)
        ]
        path.write_text(json.dumps(document))


def import_released(name):
    """These modules exist only in the release."""
    return importlib.import_module(f"fsodbench.{name}")


def write_results():
    Path("study.toml").write_text(STUDY)
    plan = fsodbench.plan_study("study.toml", precision="fp32")
    with mock.patch.object(import_released("bench.viewer"), "_MAP_SIDE", 8):  # Smaller heatmap files.
        assert not fsodbench.run_plan(plan, "results", workers=1, threads=1, quiet=True).failures


def write_models(directory):
    """`fit` takes no settings, so the recipe and the minimum input size are patched."""
    settings = import_released("methods.settings")
    recipe = settings._merge(settings.read_recipe("tiny"), tomllib.loads(NARROW_SETTINGS))
    directory.mkdir()
    for method in FITTED_METHODS:
        path = directory / f"{method}.safetensors"
        with (
            mock.patch.object(settings, "read_recipe", return_value=recipe),
            mock.patch.object(import_released("data.scale"), "_SMALLEST_PX", IMAGE_SIDE_PX),
        ):
            fsodbench.fit("data", path, shots=2, method=method, recipe="tiny", precision="fp32", quiet=True)
        predictions = fsodbench.load_detector(path, precision="fp32").predict("data/test", quiet=True)
        best = predictions.to_frame().groupby("image").head(DETECTIONS_PER_IMAGE)
        best.to_csv(path.with_suffix(".csv"), index=False, float_format="%.6g")


if __name__ == "__main__":
    WORK_DIRECTORY.mkdir()
    os.chdir(WORK_DIRECTORY)
    os.environ["FSODBENCH_HOME"] = str(WORK_DIRECTORY / "store")
    write_dataset(Path("data"))
    write_results()
    write_models(Path("models"))
    # Caches and lock files are not results.
    excluded = shutil.ignore_patterns("features", "digests", "locks", "work", ".lock")
    shutil.copytree(WORK_DIRECTORY, FIXTURE_DIRECTORY, ignore=excluded)
    (FIXTURE_DIRECTORY / ".gitattributes").write_text("* -text\n")
